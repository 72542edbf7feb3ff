"""These fail when Ray changes a private API that Shoal uses. None of them starts a cluster."""

import inspect
import os
import re
import sys
from types import SimpleNamespace

import pytest
import ray
from ray._private import ray_constants, services, state, worker
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader
from ray.core.generated import gcs_pb2

from shoal import patching
from shoal.control.ray import internals
from support.jobs import ROOT


def test_no_other_module_uses_rays_private_api_or_mocks():
    private = re.compile(r"\bray\._|_actor_id|unittest")
    sources = [*ROOT.glob("platform/**/*.py"), *ROOT.glob("trainers/**/*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["internals.py"]


def test_ray_takes_the_loopback_address_without_a_lookup(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "looked up")
    assert services.get_node_ip_address() == "looked up"
    with internals.loopback_only():
        assert services.get_node_ip_address() in ("127.0.0.1", "::1")


@pytest.mark.skipif(sys.platform != "linux", reason="processes are detached only on Linux")
def test_rays_processes_start_in_their_own_sessions():
    with internals.detached_processes():
        started = services.start_ray_process(["cat"], "test", fate_share=False, pipe_stdin=True)
    with started.process as process:
        assert os.getsid(process.pid) == process.pid


def test_uv_run_leaves_the_runtime_environment_alone(monkeypatch):
    hook = "ray._private.runtime_env.uv_runtime_env_hook"
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(f"{hook}._get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr(f"{hook}.hook", lambda _: {"py_executable": "uv run"})
    assert worker._maybe_modify_runtime_env({}, False)
    with internals.without_uv_hook():
        assert not worker._maybe_modify_runtime_env({}, False)


def test_errors_from_the_cluster_are_not_printed(capsys):
    assert "print_to_stdstream" in worker.listen_error_messages.__code__.co_names
    message = {"lines": ["a node died"], "pid": "raylet", "is_err": False}
    with internals.without_error_printing():
        worker.print_to_stdstream(message, ignore_prefix=False)
    assert not capsys.readouterr().out
    worker.print_to_stdstream(message, ignore_prefix=False)
    assert "a node died" in capsys.readouterr().out


def test_a_new_token_is_read_once_the_old_one_is_forgotten():
    try:
        for token in ("first", "second"):
            with patching.environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}):
                internals.forget_auth_token()
                assert AuthenticationTokenLoader.instance().get_raw_token(True) == token
    finally:
        internals.forget_auth_token()


def test_init_reads_the_private_options():
    source = inspect.getsource(ray.init)
    assert all(f'"{name}"' in source for name in internals.loopback_head_options("/"))


def test_the_containers_cpus_are_counted():
    assert 0 < internals.cpus_of_container() <= os.cpu_count()


def test_a_node_takes_our_settings(monkeypatch):
    def node(*arguments, **options):
        bound = inspect.signature(Node).bind(*arguments, **options)
        return SimpleNamespace(node_id=bound.arguments["ray_params"])

    assert isinstance(Node.node_id, property)
    monkeypatch.setattr(internals, "Node", node)
    settings = internals.start_node("127.0.0.1:1", {"CPU": 2, "GPU": 1, "TPU": 4}, 10**8)
    assert (settings.num_cpus, settings.num_gpus, settings.resources) == (2, 1, {"TPU": 4})


@pytest.mark.parametrize("cause", ["oom_context", "actor_died_error_context"])
def test_drains_and_causes_of_death_are_read_from_rays_tables(monkeypatch, cause):
    record, actor_id = gcs_pb2.ActorTableData(), ray.ActorID.from_random()
    getattr(record.death_cause, cause).SetInParent()
    tables = SimpleNamespace(
        get_actor_info={actor_id: record.SerializeToString()}.get,
        get_draining_nodes=lambda: {"node": 0},
    )
    assert all(hasattr(ray._raylet.GlobalStateAccessor, name) for name in vars(tables))
    assert isinstance(ray.actor.ActorHandle._actor_id, property)
    monkeypatch.setattr(state.state, "_connect_and_get_accessor", lambda: tables)
    assert internals.draining_nodes() == {"node"}
    assert internals.was_oom_killed(SimpleNamespace(_actor_id=actor_id)) == (cause == "oom_context")
    assert not internals.was_oom_killed(SimpleNamespace(_actor_id=ray.ActorID.from_random()))


def test_tpu_slices_have_the_names_and_topologies_that_we_expect():
    assert internals.tpu_head_resource("2x2x4", "TPU-V4") == "TPU-v4-32-head"
    assert internals.is_tpu_topology("4x4", "TPU-V6E")
    assert not internals.is_tpu_topology("3x3", "TPU-V6E")
    assert "2x2x4" in internals.tpu_topologies("v5p")
    inspect.signature(internals.tpu.wait_for_tpu_vfio_ready).bind()
