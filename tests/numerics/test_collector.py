import gc

import pytest

from conjmc.numerics.collector import collector_paused


def test_the_collector_is_left_as_it_was_found_even_after_an_error():
    with collector_paused():
        with pytest.raises(ZeroDivisionError), collector_paused():
            _ = 1 / 0
        assert not gc.isenabled()
    assert gc.isenabled()
