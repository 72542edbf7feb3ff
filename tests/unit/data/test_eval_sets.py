import numpy as np
import pytest

import shoal
from shoal.data.examples import TokenExamples
from support.examples import specs_of
from support.jobs import moe_job, save


def test_a_stage_adds_and_drops_named_sets_and_each_reads_its_own_files(folder):
    for name in "abc":
        (folder / f"{name}.txt").write_text(name * 3)
    sets = {"code": "a.txt", 2024: [{"path": "b.txt", "weight": 2}, {"path": "c.txt"}]}
    stages = [{}, {"data": {"eval": {"code": None, "prose": "c.txt"}}}]

    def first_tokens(spec):
        return {
            name: bytes(TokenExamples(own, "eval")(np.arange(1))["inputs"][0, :3].tolist())
            for name, own in spec.eval_sets().items()
        }

    assert list(map(first_tokens, specs_of(folder, stages, train="a.txt", eval=sets))) == [
        {"eval/code": b"aaa", "eval/2024": b"bbb"},
        {"eval/2024": b"bbb", "eval/prose": b"ccc"},
    ]


def test_named_sets_survive_saving_and_take_overrides(folder):
    stages = [{"name": "a", "steps": 1, "data": {"eval": {"code": None}}}]
    job = moe_job(folder, data={"eval": {"code": "a.txt", "prose": "b/"}}, stages=stages)
    assert shoal.load_job(save(job)) == job
    [stage] = shoal.load_job(save(job), ["data.eval.prose=007"]).stages
    assert stage.data.eval == {"code": None, "prose": str(folder / "007")}


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({}, "data.eval = {}: name at least one set"),
        ({"a/b": "a.txt"}, "data.eval.a/b = .*letters, digits"),
        ({"held": 0.1}, "data.eval.held = 0.1: a named set should be a path"),
        ({"code": [{"path": "a.txt", "wieght": 1}]}, "data.eval.code.0.wieght .*mean weight"),
        ({"code": "absent.txt"}, "absent.txt': no such file"),
    ],
)
def test_a_faulty_set_is_named(folder, sets, message):
    with pytest.raises(shoal.JobError, match=message):
        specs_of(folder, eval=sets)
