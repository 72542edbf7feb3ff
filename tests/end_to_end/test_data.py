"""From a file to what a worker's step function is given."""

import json

import pytest

from support.chats import reply, user, write_chats, write_tokenizer
from support.jobs import moe_job, save, toy_job
from support.mlflow_store import Tracked
from support.processes import metrics_of, shoal_command

END = 256


@pytest.mark.long
@pytest.mark.promise(8)
def test_a_step_gets_the_files_tokens_and_a_loss_mask_on_the_completions(tmp_path, cluster):
    records = [("ab", "cd"), ("e", "f"), ("é", "xyz")]
    lines = (json.dumps({"prompt": prompt, "completion": text}) for prompt, text in records)
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    data = {"train": tmp_path / "pairs.jsonl", "seq_len": 8, "batch_size": 1, "shuffle": False}
    stages = [{"name": "only", "steps": 2}]
    job = toy_job(tmp_path, trainer="support.trainers:Echoing", data=data, stages=stages)
    shoal_command("run", save(job), env=cluster.env)

    def seen(name):
        return [[row[f"{name}/{position}"] for position in range(8)] for row in metrics_of(job)]

    # Best fit puts the records of 3 and 6 tokens together, since they fill a row of seq_len + 1.
    rows = [[*b"abcd", END, 0, 0, 0, 0], [*b"ef", END, *"éxyz".encode(), END]]
    assert seen("inputs") == [row[:-1] for row in rows]
    assert seen("targets") == [row[1:] for row in rows]
    assert seen("segment_ids") == [[1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 2, 2, 2, 2, 2]]
    assert seen("positions") == [[0, 1, 2, 3, 4, 0, 1, 2], [0, 1, 2, 0, 1, 2, 3, 4]]
    assert seen("loss_mask") == [[0, 1, 1, 1, 0, 0, 0, 0], [1, 1, 0, 0, 1, 1, 1, 1]]


@pytest.mark.extended
def test_a_run_on_chats_lasts_its_epochs_and_scores_each_named_set(tmp_path, cluster, mlflow):
    sets = {
        name: write_chats(tmp_path / f"{name}.jsonl", *[[user("q"), reply(text)]] * 6)
        for name, text in (("seen", "aaaa"), ("unseen", "zyxw"))
    }
    data = {"train": sets["seen"], "eval": sets, "seq_len": 32, "batch_size": 2}
    data["tokenizer"] = write_tokenizer(tmp_path / "tok")
    model, stages = {"vocab_size": 262, "use_indexer": False}, [{"name": "only", "epochs": 4}]
    settings = {"optimizer": {"lr": 0.05}, "tracking": {"uri": mlflow}}
    job = moe_job(tmp_path, data=data, model=model, stages=stages, **settings)
    output = shoal_command("run", save(job), env=cluster.env).stdout
    last = metrics_of(job)[-1]
    assert last["step"] == 12
    assert last["eval/seen/loss/lm"] < 1 < 3 < last["eval/unseen/loss/lm"]
    assert "eval/loss" not in last
    assert f"eval/unseen/loss/lm {last['eval/unseen/loss/lm']:.4f}" in output
    assert Tracked(job, mlflow).points("eval/seen/loss/lm") == [(12, last["eval/seen/loss/lm"])]
    assert "Finished 12 steps" in shoal_command("run", save(job), env=cluster.env).stdout
