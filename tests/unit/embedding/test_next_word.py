import numpy as np

import shoal
from support.in_process import programs_of


def test_an_example_is_a_word_after_those_of_its_own_document(tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/1.txt").write_text("To be, or\nnot to BE")
    (tmp_path / "text/2.txt").write_text("be not")
    job = shoal.Job(
        name="words",
        trainer="embedding",
        run_dir=tmp_path / "run",
        model={"vocab_size": 5, "context": 2},
        data={"train": tmp_path / "text", "batch_size": 2, "shuffle": False},
        stages=[{"name": "only", "steps": 1, "optimizer": {"lr": 1}}],
    )
    [programs] = programs_of(job)
    batch = programs.stage.examples("train", np.arange(9))
    names = np.array(["?", ".", "be", "not", "to", "_"])
    windows = np.column_stack([batch["ids.context"], batch["label"]])[batch["loss_mask"]]
    assert [" ".join(names[window]) for window in windows] == [
        *("to be ?", "be ? ?", "? ? not", "? not to", "not to be", "to be ."),
        *("_ be not", "be not ."),
    ]
