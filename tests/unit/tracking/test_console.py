import io
import re
from pathlib import Path

import pytest
import rich.console

from shoal.tracking.console import Console
from support.jobs import toy_job
from support.journals import ODD, journal, launched, steps


@pytest.mark.parametrize("terminal", [False, True])
def test_the_console_has_a_bar_only_in_a_terminal_and_shows_names_as_text(terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    output = rich.console.Console(file=io.StringIO(), force_terminal=terminal, width=150)
    with Console(output) as console:
        for entry in journal(launched(toy_job(Path("/"))), *steps(range(1, 6), loss=1.25)):
            console.show(entry)
    shown = output.file.getvalue()
    assert f"Stage {ODD}: training 5 of 10 parameters" in shown
    assert "step 3/6  loss 1.2500  5 tokens/s  0:00:03 left" in shown
    assert ("\x1b" in shown) == terminal
    assert bool(re.search(r"━.*5/6.*loss 1\.2500.*0:00:01 left", shown)) == terminal
