import logging

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
logging.getLogger("pymc").setLevel(logging.ERROR)


@pytest.fixture(scope="session")
def _client():
    from dask.distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def cluster(_client):
    """The client of two worker processes, which is Dask's scheduler during this test alone."""
    import dask

    _client.wait_for_workers(2, timeout=15)
    with dask.config.set(scheduler=_client):
        yield _client
