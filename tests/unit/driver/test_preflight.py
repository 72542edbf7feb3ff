import socket
import subprocess
import sys

import pytest

import shoal
from shoal.driver.preflight import check_job
from support.jobs import DENSE, ROOT, moe_job
from support.published import shipped_job

V5P = {"accelerator": "tpu", "type": "v5p"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"index_topk": 4}}, "model.index_topk = 4: .* indexer_topk"),
        ({"model": {"use_sparse_indexer": True}}, "Shoal calls it use_indexer"),
        (
            {"model": {"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}},
            "model.rope_theta = 5: rope_theta is also given as 6",
        ),
        ({"model": {"hiden_size": 4}}, "did you mean hidden_size"),
        ({"model": {"n_group": 3}}, "model.n_group = 3: should divide model.n_routed_experts = 8"),
        ({"model": {"num_experts_per_tok": 5}}, "model.num_experts_per_tok = 5: .* at most 4"),
        ({"model": {"pretrained": "absent"}}, "model.pretrained = .*absent.: no such file"),
        ({"objective": {"lm_weight": 1}}, "stages.0.objective.lm_weight = 1: .* lm_loss_weight"),
        (
            {"model": {"use_indexer": False}, "objective": {"indexer_loss_weight": 1}},
            "stages.0.objective.indexer_loss_weight = 1.0: needs model.use_indexer: true",
        ),
        ({"trainable_parameters_mask": "indexer", "objective": DENSE}, "leaves nothing to train"),
        ({"objective": DENSE | {"lm_loss_weight": 0}}, "leaves nothing to train"),
        ({"mesh": {"fsdp": 3}}, "mesh.fsdp = 3.* need 3 devices, but a slice has 1"),
        ({"cluster": {"accelerator": "tpu", "hosts_per_slice": 2}}, "by cluster.type and topology"),
        ({"cluster": {"topology": "4x4"}}, "needs cluster.accelerator: tpu and a cluster.type"),
        ({"cluster": V5P | {"topology": "4 by 4"}}, "such as 4x4x8"),
        ({"cluster": V5P | {"topology": "4x4"}}, "no such v5p slice; the smallest are 2x2x1, "),
        ({"cluster": V5P | {"topology": "2x2x2", "hosts_per_slice": 4}}, "not 4 hosts of 4 chips"),
        ({"skip_batches": [1, 10**30]}, "skip_batches.0.1 = .* at most 2,147,483,647"),
        ({"cluster": {"slices": 10**9}}, "cluster.slices.max = 1000000000: .* 10,000"),
        (
            {
                "skip_batches": [2, 5],
                "stages": [
                    {"name": "a", "steps": 3},
                    {"name": "b", "steps": 3, "data": {"batch_size": 2}},
                ],
            },
            "runs on into stage b, which has other batches; split the range before step 4",
        ),
        ({"skip_batches": 3}, "skip_batches = 3: should be a first and a last step"),
        ({"skip_batches": [3, 2]}, r"skip_batches = \[3, 2\]: the first step should be at most"),
        ({"data": {"train": [{"path": "a", "wieght": 2}]}}, "train.0.wieght = 2: .* weight"),
        ({"data": {"train": [{"path": "a", "weight": 0}]}}, "train.0.weight = 0: .* greater than"),
        ({"cluster": {"env": {"A=B": "1"}}}, "cluster.env.A=B = '1': a variable's name has only"),
        ({"cluster": {"env": {"A": None}}}, "cluster.env.A = None: should be a valid string"),
        ({"cluster": {"env": {"A": "\0"}}}, "cluster.env.A = .*: should be text"),
        ({"cluster": {"env": ["A=1"]}}, "cluster.env = .*: should be a block of key: value"),
        ({"cluster": {"env": {"CUDA_VISIBLE_DEVICES": 0}}}, "Ray sets this"),
        ({"cluster": {"compiler_options": {"--xla_x": 1}}}, "options.--xla_x = 1: .* without dash"),
        ({"cluster": {"compiler_options": {"xla_x": [1]}}}, "options.xla_x = .*: should be true, "),
        ({"mesh": {"data": -1}}, "only one axis can be -1"),
        ({"optimizer": {"warmup_steps": 5, "decay_steps": 5}}, "more than warmup_steps = 5"),
        ({"data": {"train": None}}, "data.train is missing"),
        ({"data": {"train": "sample:shakespeare"}}, "use sample:python-stdlib"),
        (
            {"trainer": "mo"},
            "trainer = 'mo': should be lm, moe, embedding or my_package.module:MyTrainer",
        ),
        ({"trainer": "absent_module:Trainer"}, "No module named 'absent_module'"),
        ({"trainer": "json:JSONDecoder"}, "could not be set up .* no attribute 'Config'"),
    ],
)
def test_a_mistake_names_its_key_value_and_remedy(tmp_path, changes, message):
    with pytest.raises(shoal.JobError, match=message):
        check_job(moe_job(tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run_dir": "file.txt/run"}, "file.txt is not a folder"),
        ({"run_dir": "project"}, "not a Shoal run, and its checkpoints/ would be overwritten"),
        ({"tracking": {"uri": "./mlruns"}}, "MLflow needs a server or a database"),
    ],
)
def test_storage_that_would_not_do_is_refused(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.txt").touch()
    (tmp_path / "project/checkpoints/100").mkdir(parents=True)
    with pytest.raises(shoal.JobError, match=message):
        shoal.run(moe_job(tmp_path, **changes))


def test_an_address_that_nothing_answers_changes_nothing(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(shoal.JobError, match="cannot join that Ray cluster"):
            shoal.run(moe_job(tmp_path), address=f"127.0.0.1:{reserved.getsockname()[1]}")
    assert not (tmp_path / "run").exists()


def test_checking_a_job_claims_no_device():
    program = (
        "import shoal, shoal.driver.preflight as p; from jax._src import xla_bridge;"
        "p.check_job(shoal.load_job('configs/quickstart.yaml'));"
        "print(xla_bridge.backends_are_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"False\n"


@pytest.mark.parametrize("path", [*map(shipped_job, sorted(ROOT.glob("configs/*.yaml")))])
def test_the_example_jobs_pass_their_checks(path):
    assert check_job(shoal.load_job(path, {"data.train": "sample:random-tokens"})).specs
