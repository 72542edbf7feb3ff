"""From a file to what a worker's step function is given."""

import json

import pytest

from support.jobs import save, toy_job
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

    assert seen("inputs") == [[*b"abcd", END, *b"ef", END], [*"éxyz".encode(), END, 0, 0]]
    assert seen("targets") == [[*sequence[1:], 0] for sequence in seen("inputs")]
    assert seen("segment_ids") == [[1, 1, 1, 1, 1, 2, 2, 2], [1, 1, 1, 1, 1, 1, 0, 0]]
    assert seen("positions") == [[0, 1, 2, 3, 4, 0, 1, 2], [0, 1, 2, 3, 4, 5, 0, 1]]
    assert seen("loss_mask") == [[0, 1, 1, 1, 0, 1, 1, 0], [0, 1, 1, 1, 1, 0, 0, 0]]
