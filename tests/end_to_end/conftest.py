import pytest

from support.jobs import toy_job
from support.processes import RayCluster, Running, metrics_of, training_values


@pytest.fixture(scope="session")
def cluster():
    """One `ray start` head for all the tests that need no cluster of their own."""
    with RayCluster(cpus=2) as started:
        yield started


@pytest.fixture(scope="session")
def toy_reference(cluster, tmp_path_factory):
    """The toy job's 20 steps on two hosts, undisturbed."""
    job = toy_job(tmp_path_factory.mktemp("reference"), cluster={"slices": 2})
    with Running(job, env=cluster.env) as running:
        running.ends_with(0)
    return training_values(metrics_of(job))
