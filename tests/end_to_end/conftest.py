import json
import os
from pathlib import Path

import pytest
from filelock import FileLock
from mlflow import MlflowClient

from support.jobs import toy_job
from support.mlflow_store import mlflow_server
from support.processes import NO_TRACKING, Running, metrics_of, training_values
from support.ray_nodes import RayCluster


@pytest.fixture(scope="session")
def mlflow(tmp_path_factory):
    """A store for the jobs whose tracking a test reads, to give as their `tracking.uri`."""
    uri = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
    MlflowClient(uri).search_experiments()  # creates the tables before a test and a run race to
    return uri


@pytest.fixture(scope="module")
def tracking_server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow-server")) as uri:
        yield uri


@pytest.fixture(scope="session")
def cluster():
    """One head with room for two hosts, for all the tests that leave its nodes alone."""
    with RayCluster(cpus=2, **NO_TRACKING) as started:
        yield started


@pytest.fixture(scope="module")
def cluster_with_dashboard():
    """For the Ray Jobs API and Ray's metrics. The dashboard costs more than a launch does."""
    with RayCluster(cpus=2, dashboard=True, **NO_TRACKING) as started:
        yield started


@pytest.fixture(scope="module")
def bare_head():
    with RayCluster(cpus=0, **NO_TRACKING) as started:
        yield started


@pytest.fixture
def nodes(bare_head):
    """A cluster whose only room for hosts is on the nodes that the test adds."""
    yield bare_head
    bare_head.remove_nodes()


@pytest.fixture(scope="session")
def toy_reference(cluster, tmp_path_factory):
    """The toy job's 20 steps on two hosts, undisturbed. One pytest worker runs them for all."""
    kept = Path(os.environ["SHOAL_TEST_SESSION"], "toy-reference.json")
    with FileLock(kept.with_suffix(".lock")):
        if not kept.exists():
            job = toy_job(tmp_path_factory.mktemp("reference"), cluster={"slices": 2})
            with Running(job, env=cluster.env) as running:
                running.ends_with(0)
            kept.write_text(json.dumps(training_values(metrics_of(job))))
    return json.loads(kept.read_text())
