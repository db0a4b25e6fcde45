import gc
import logging
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

from conjmc.checks import two_sample
from conjmc.checks.two_sample import FAMILY_LEVEL
from tests.oracles import LEAST_P

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
logging.getLogger("pymc").setLevel(logging.ERROR)
gc.set_threshold(50_000, 20)  # a worker soon holds millions of graph nodes, which each sweep walks


@pytest.fixture(scope="module")
def _rare_alarms():
    """Right draws fail a check once in 200 runs by design, which a test must not."""
    with patch.object(two_sample, "FAMILY_LEVEL", LEAST_P):
        yield


@pytest.fixture
def _usual_alarms(monkeypatch):
    monkeypatch.setattr(two_sample, "FAMILY_LEVEL", FAMILY_LEVEL)


@pytest.fixture(scope="session")
def _workers():
    from dask.distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # The scheduler serves HTTP even so, by default on a fixed port of every interface.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    ) as workers:
        yield workers


@pytest.fixture
def cluster(_workers):
    """A client of two worker processes, which is Dask's scheduler during this test alone."""
    with _workers.get_client() as client:
        client.wait_for_workers(2, timeout=120)  # an earlier test may have killed one
        yield client
