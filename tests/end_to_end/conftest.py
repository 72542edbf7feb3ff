import pytest

from support.jobs import toy_job
from support.mlflow_store import mlflow_server
from support.processes import Running, metrics_of, training_values
from support.ray_nodes import RayCluster


@pytest.fixture(scope="session")
def mlflow(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as uri:
        yield uri


@pytest.fixture(scope="session")
def cluster(mlflow):
    """One head with room for two hosts, for all the tests that leave its nodes alone."""
    with RayCluster(cpus=2, dashboard=True, MLFLOW_TRACKING_URI=mlflow) as started:
        yield started


@pytest.fixture(scope="module")
def bare_head(mlflow):
    with RayCluster(cpus=0, MLFLOW_TRACKING_URI=mlflow) as started:
        yield started


@pytest.fixture
def nodes(bare_head):
    """A cluster whose only room for hosts is on the nodes that the test adds."""
    yield bare_head
    bare_head.remove_nodes()


@pytest.fixture(scope="session")
def toy_reference(cluster, tmp_path_factory):
    """The toy job's 20 steps on two hosts, undisturbed."""
    job = toy_job(tmp_path_factory.mktemp("reference"), cluster={"slices": 2})
    with Running(job, env=cluster.env) as running:
        running.ends_with(0)
    return training_values(metrics_of(job))
