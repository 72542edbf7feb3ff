import os

import numpy as np
import pytest

import shoal
from shoal.data.files import PYTHON_STDLIB, find_files
from support.jobs import ROOT
from support.processes import shoal_command


@pytest.mark.long
def test_the_quickstart_learns_the_text_and_teaches_the_indexer(tmp_path):
    as_for_users = {
        k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_", "RAY_"))
    }
    done = shoal_command("run", ROOT / "configs/quickstart.yaml", cwd=tmp_path, env=as_for_users)
    assert done.stderr == ""
    assert "shoal ui" in done.stdout.splitlines()[-1]

    rows = shoal.Run(tmp_path / "runs/quickstart").metrics()
    text = b"".join(file.read_bytes() for file in find_files("", PYTHON_STDLIB))
    shares = np.unique(np.frombuffer(text, np.uint8), return_counts=True)[1] / len(text)
    assert rows[-1]["eval/loss/lm"] < -np.sum(shares * np.log(shares)) - 0.3
    recall = {row["stage"]: row["indexer/recall"] for row in rows if "indexer/recall" in row}
    assert recall["indexer-warmup"] > recall["dense"] + 0.2
    assert {row["devices"] for row in rows} == {2}
