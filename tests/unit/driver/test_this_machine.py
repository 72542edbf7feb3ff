"""A job that a private cluster could never hold is refused, and any other is not."""

import pytest

import shoal
from shoal.driver import preflight, this_machine
from shoal.driver.preflight import check_job
from support.jobs import ROOT, TINY_LLAMA, moe_job, toy_job

GIB = 1 << 30


@pytest.fixture(autouse=True)
def laptop(monkeypatch):
    monkeypatch.setattr(this_machine, "machine_bytes", lambda: 8 * GIB)


def shipped(name, *overrides):
    return shoal.load_job(ROOT / f"configs/{name}.yaml", overrides)


@pytest.mark.promise(4)
@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("quickstart", "cluster.slices=10000", "^cluster.slices = 10000: 10,000 hosts need"),
        ("quickstart", "stages.2.cluster.slices=99", "^stages.2.cluster.slices = 99: "),
        ("quickstart", "cluster.hosts_per_slice=4000", "cluster.hosts_per_slice = 4000: "),
        ("quickstart", "cluster.devices_per_host=5000", "^cluster.devices_per_host = 5000, "),
        ("quickstart", "model.hidden_size=1e6", "^model.hidden_size = 1000000, .* weights"),
        ("quickstart", "data.batch_size=1e6", "^data.batch_size = 1000000, .* activations"),
        ("embedding", "model.vocab_size=2e9", "^model.vocab_size = 2000000000, "),
        ("kimi-k2-1t", "seed=0", "^cluster.topology = "),
    ],
)
def test_the_keys_most_to_blame_are_named(name, override, message):
    with pytest.raises(shoal.JobError, match=message):
        check_job(shipped(name, override), here=True)


def test_a_pretrained_model_that_is_too_large_is_refused_before_its_weights_are_read(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # 7B parameters
    job = moe_job(tmp_path).model_copy(update={"model": {"pretrained": str(tmp_path)}})
    with pytest.raises(shoal.JobError, match=r"^model\.pretrained = .* has 8\.0 GiB"):
        check_job(job, here=True)


def test_a_trainer_of_ones_own_has_its_weights_counted(tmp_path):
    job = toy_job(tmp_path, trainer="support.trainers:Summing", model={"width": 100_000})
    with pytest.raises(shoal.JobError, match=r"^model\.width = 100000: .* 37\.8 GiB"):
        check_job(job, here=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"cluster": {"slices": 8}},
        {"cluster": {"slices": {"min": 1, "max": 10_000}}},
        {"data": {"batch_size": 1_000_000, "microbatch_size": 8}},
        {"data": {"batch_size": 1_000_000}, "memory": {"mode": "auto"}},
    ],
)
def test_a_job_that_can_fit_is_accepted(tmp_path, changes):
    job = moe_job(tmp_path, **changes).model_copy(update={"model": TINY_LLAMA})
    assert check_job(job, here=True).specs


def test_only_the_stages_that_are_left_must_fit(tmp_path, monkeypatch):
    stages = [{"name": "a", "steps": 5, "cluster": {"slices": 99}}, {"name": "b", "steps": 5}]
    job = toy_job(tmp_path, stages=stages)
    monkeypatch.setattr(preflight, "continued_launch", lambda *_: None)
    monkeypatch.setattr(preflight, "committed_steps", lambda _: [5])
    assert check_job(job, anew=False, here=True).specs
    monkeypatch.setattr(preflight, "committed_steps", lambda _: [4])
    with pytest.raises(shoal.JobError, match="99 hosts need"):
        check_job(job, anew=False, here=True)


def test_such_a_job_is_still_planned_and_may_run_on_a_cluster():
    job = shipped(
        "quickstart", "model.hidden_size=1e6", "stages=[{name: a, steps: 1}]", "optimizer.lr=1"
    )
    assert check_job(job, with_data=False, here=this_machine.is_private("head:6379")).specs
    assert not shoal.plan(job)["fits"]
