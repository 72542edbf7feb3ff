import errno
import gzip
import json
import math
import shutil
from pathlib import Path

import pytest

from shoal.storage import paths
from shoal.tracking import events, history, summaries
from shoal.tracking.console import Console
from shoal.tracking.history import History, history_summaries, load_history
from shoal.tracking.journal import JournalWriter, read_journal
from shoal.tracking.mlflow.runs import Cursor
from shoal.tracking.recorder import Recorder
from support.jobs import toy_job
from support.journals import launched, write_notices


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(summaries, "EVERY", 10)


def stepped(first, last):
    values = {"devices": 2, "step_time_s": 1e-6, "tokens_per_s": 1.0, "grad_norm": math.inf}
    return [events.Stepped(n, "one", values | {"loss": 1 / n}) for n in range(first, last + 1)]


def eventful():
    job = toy_job(Path("/"))
    fault = events.Incident(1, "failure", "caf\udce9", 20, 5, 1.5, {"wait": 1}, True, "memory")
    started = events.StageStarted("one", "data=2", 10, 5, "full")
    first = [launched(job), started, *stepped(1, 20), events.Committed(12, [12]), fault]
    return [*first, *stepped(16, 30), launched(job, 2, restore_step=12), *stepped(13, 16)]


def record(journal, recorded, before=None):
    recorder = Recorder(JournalWriter(journal, lambda: None), before or History(), Console())
    for event in recorded:
        recorder.record(event)
        recorder.flush()


def stored(journal):
    return sorted((journal / "summaries").iterdir())


@pytest.fixture
def starts(monkeypatch):
    """The entries after which `load_history` has read the journal."""
    found = []
    monkeypatch.setattr(
        history, "read_journal", lambda folder, n: found.append(n) or read_journal(folder, n)
    )
    return found


def test_a_summary_and_the_tail_give_what_the_whole_journal_does(tmp_path, starts):
    record(tmp_path, eventful()[:25])
    record(tmp_path, eventful()[25:], load_history(tmp_path))
    assert load_history(tmp_path) == History(read_journal(tmp_path))
    assert load_history(tmp_path).replays.compared == 9
    assert (starts, len(stored(tmp_path))) == ([20, 40, 40], 2)


def test_a_summary_has_what_the_last_coordinator_wrote_after_this_one_read(tmp_path):
    record(tmp_path, eventful()[:22])
    stale = load_history(tmp_path)
    record(tmp_path, eventful()[22:24], load_history(tmp_path))
    record(tmp_path, eventful()[24:], stale)
    assert load_history(tmp_path) == History(read_journal(tmp_path))


def of_a_later_format(content):
    return gzip.compress(json.dumps(json.loads(gzip.decompress(content)) | {"format": 2}).encode())


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[:-9],
    "flipped": lambda content: content[:200] + bytes([content[200] ^ 1]) + content[201:],
    "later": of_a_later_format,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_summaries_are_passed_over_and_replaced(tmp_path, starts, damage):
    record(tmp_path, eventful())
    for path in reversed(stored(tmp_path)):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
        assert load_history(tmp_path) == History(read_journal(tmp_path))
    load_history(tmp_path)
    assert starts == [30, 0, len(eventful())]


def test_the_summary_of_another_journal_is_not_believed(tmp_path):
    record(tmp_path / "a", eventful())
    write_notices(tmp_path / "b", range(35))
    shutil.copytree(tmp_path / "a/summaries", tmp_path / "b/summaries")
    assert history_summaries(tmp_path / "b").newest() is None


def test_a_summary_that_cannot_be_stored_fails_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    write_file = paths.write_file

    def without_room(path, content):
        write_file(path, content if path.suffix == ".json" else b"")
        if path.suffix == ".gz":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(paths, "write_file", without_room)
    record(tmp_path, eventful())
    assert (load_history(tmp_path).step, stored(tmp_path)) == (16, [])


def test_other_fields_need_another_format():
    """A summary that lacks a field would be read with that field's default."""

    def count(state):
        inner = [value for value in vars(state).values() if hasattr(value, "__dict__")]
        return len(vars(state)) + sum(map(count, inner))

    assert (summaries.FORMAT, count(Cursor())) == (1, 43)
