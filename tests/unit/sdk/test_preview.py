import json

import pytest
from typer.testing import CliRunner

import shoal
from shoal.cli.app import app
from support.jobs import moe_job, save, toy_job


@pytest.fixture
def job(tmp_path):
    for name, text in {"a": "a" * 39, "b": "é\x1b[2J[red]" + "b" * 8, "c": "c" * 9}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    a, b, c = (str(tmp_path / f"{name}.txt") for name in "abc")
    stages = [
        {"name": "first", "steps": 1, "data": {"train": a}},
        {"name": "second", "steps": 2, "data": {"train": [{"path": b}, {"path": a, "weight": 3}]}},
    ]
    return moe_job(tmp_path, data={"eval": {"other": c}, "shuffle": False}, stages=stages)


def test_each_source_has_its_counts_and_its_epochs_over_all_stages(job):
    def figures(**options):
        keys = ("split", "documents", "tokens", "scored_tokens", "epochs")
        sources = shoal.preview(job, **options)["sources"]
        return {source["name"][-5:]: [source[key] for key in keys] for source in sources}

    assert figures() == {
        "a.txt": ["train", 1, 40, 39, (4 + 6) / 2],
        "b.txt": ["train", 1, 20, 19, 2],
        "c.txt": ["eval/other", 1, 10, 9, None],
    }
    assert figures(stage="second")["a.txt"][-1] == 6 / 2


def test_the_command_prints_the_same_and_no_control_character_of_the_data(job):
    arguments = ["preview", str(save(job)), "--stage", "second", "--examples", "1"]
    assert json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout) == shoal.preview(
        job, "second", 1
    )
    assert "> é\\x1b[2J[red]bbbbbbbb<|endoftext|>" in CliRunner().invoke(app, arguments).stdout


def test_a_trainer_with_its_own_examples_shows_their_arrays(tmp_path):
    found = shoal.preview(toy_job(tmp_path), examples=2)
    assert (found["sources"], [[*example] for example in found["examples"]]) == (
        [],
        [["x", "real"]] * 2,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stage": "frist"}, "choose first or second"), ({"examples": -1}, "from 0 to 10000")],
)
def test_bad_options(job, options, message):
    with pytest.raises(shoal.JobError, match=message):
        shoal.preview(job, **options)
