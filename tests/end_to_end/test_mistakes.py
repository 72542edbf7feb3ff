"""Bad input to the real command. tests/unit/driver/test_preflight.py has many more mistakes."""

import subprocess
import sys

import numpy as np
import pytest

from support.jobs import moe_job, save

BAD_INPUTS = {
    "typo": (
        ["optimizer.warmup_step=5"],
        ["optimizer.warmup_step = 5", "did you mean warmup_steps"],
    ),
    "experts": (
        ["model.n_routed_experts=12", "mesh.expert=8", "cluster.devices_per_host=8"],
        ["mesh.expert = 8", "model.n_routed_experts = 12", "'mesh.fsdp=2 mesh.expert=4' or"],
    ),
    "mask": (
        ["stages.0.trainable_parameters_mask=[.*indexr.*]"],
        ["stages.0.trainable_parameters_mask = '.*indexr.*' matches no parameter", ".indexer."],
    ),
    "token": (
        ["data.train=tokens.npy"],
        ["tokens.npy", "token id 300", "model.vocab_size = 257", "raise it to 301"],
    ),
    "file": (["data.train=absent.txt"], ["data.train = ", "absent.txt", "check the path"]),
    "hosts": (["cluster.slices=10000"], ["cluster.slices = 10000", "--address"]),
    "memory": (
        ["model.hidden_size=1e6", "model.vocab_size=1e6"],
        ["model.hidden_size = 1000000", "and this machine has"],
    ),
}
QUICK = ("typo", "experts", "hosts")
# An address space of 4 GiB, in which allocating what the job asks for would fail.
CAPPED = ["sh", "-c", 'ulimit -v 4194304; exec "$@"', "sh"]
# Fails the command if anything imports Ray.
WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from shoal.cli import main; main()"


@pytest.mark.promise(4)
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in QUICK else pytest.mark.long) for case in BAD_INPUTS],
)
def test_bad_input_exits_2_before_ray_starts(tmp_path, case):
    overrides, fragments = BAD_INPUTS[case]
    np.save(tmp_path / "tokens.npy", np.array([1, 2, 300, 4]))
    path = save(moe_job(tmp_path))
    command = [sys.executable, "-c", WITHOUT_RAY, "run", path, *overrides]
    command = CAPPED + command if case in ("hosts", "memory") else command
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert len(done.stderr.splitlines()) == 1
    for fragment in fragments:
        assert fragment in done.stderr
    assert not (tmp_path / "run").exists()
