import os

import numpy as np
import pytest

import shoal
from shoal.data.ingest.files import PYTHON_STDLIB, find_files
from support.isolation import run_isolated
from support.jobs import ROOT
from support.processes import BIN


@pytest.mark.long
@pytest.mark.promise(5)
@pytest.mark.promise(7)
def test_the_quickstart_stays_private_learns_the_text_and_teaches_the_indexer(tmp_path):
    (home := tmp_path / "home").mkdir()
    as_for_a_newcomer = {"PATH": os.environ["PATH"], "HOME": str(home)}
    command = [BIN / "shoal", "run", ROOT / "configs/quickstart.yaml"]
    done, listened_on, tries = run_isolated(command, cwd=tmp_path, env=as_for_a_newcomer)
    assert (done.returncode, done.stderr) == (0, "")
    assert "shoal ui" in done.stdout.splitlines()[-1]
    assert ({address.is_loopback for address in listened_on}, tries) == ({True}, 0)

    rows = shoal.Run(tmp_path / "runs/quickstart").metrics()
    text = b"".join(file.read_bytes() for file in find_files("", PYTHON_STDLIB))
    shares = np.unique(np.frombuffer(text, np.uint8), return_counts=True)[1] / len(text)
    assert rows[-1]["eval/loss/lm"] < -np.sum(shares * np.log(shares)) - 0.3
    recall = {row["stage"]: row["indexer/recall"] for row in rows if "indexer/recall" in row}
    assert recall["indexer-warmup"] > recall["dense"] + 0.2
    assert {row["devices"] for row in rows} == {2}
    assert 0.2 < rows[-1]["moe/load_min"] < rows[-1]["moe/load_max"] < 3
    assert not any(word in done.stdout for word in ("collapsed", "jumped", "not moved"))
