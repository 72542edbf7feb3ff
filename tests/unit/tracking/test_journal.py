import errno
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from shoal.storage import paths
from shoal.tracking import segments
from shoal.tracking.console import Console
from shoal.tracking.events import Notice
from shoal.tracking.history import History
from shoal.tracking.journal import JournalWriter
from shoal.tracking.recorder import Recorder
from support.journals import notices, write_notices


def texts(count):
    return [str(n) for n in range(count)]


def tear(path, content, share=0.5):
    path.write_bytes(content[: int(len(content) * share)])
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def no_fsync(monkeypatch):
    monkeypatch.setattr(paths.os, "fsync", lambda _: None)


def test_a_long_journal_has_few_files_and_a_follower_misses_nothing(tmp_path, no_fsync):
    writer = threading.Thread(target=write_notices, args=(tmp_path, range(1500)))
    writer.start()
    followed = []
    while writer.is_alive():
        followed += notices(tmp_path, len(followed))
    followed += notices(tmp_path, len(followed))
    assert followed == notices(tmp_path) == texts(1500)
    assert len(list(tmp_path.iterdir())) < 64


def test_files_torn_by_a_crash_cost_only_what_they_alone_held(tmp_path, no_fsync):
    write_notices(tmp_path, "abc")
    max(tmp_path.iterdir()).write_text('[[3,1.5,{"ki')
    (tmp_path / f"{1:010}-{3:010}.json").write_text("[[1,")  # a merge
    assert notices(tmp_path) == ["a", "b"]
    write_notices(tmp_path, "d")
    assert notices(tmp_path) == ["a", "b", "d"]
    write_notices(tmp_path, texts(32))  # its first merge takes in what earlier launches left
    assert notices(tmp_path) == ["a", "b", "d", *texts(32)]
    assert len(list(tmp_path.iterdir())) == 1


def test_files_stop_growing_at_a_size_whatever_the_launches(tmp_path, monkeypatch, no_fsync):
    monkeypatch.setattr(segments, "_FULL_BYTES", 4000)
    for launch in range(10):
        write_notices(tmp_path, range(50 * launch, 50 * launch + 50))
    sizes = [path.stat().st_size for path in tmp_path.iterdir()]
    assert notices(tmp_path) == texts(500)
    assert len(sizes) < 32
    assert max(sizes) < 8000


def test_text_that_is_not_unicode_is_read_back(tmp_path):
    write_notices(tmp_path, ["caf\udce9"])
    assert notices(tmp_path) == ["caf\udce9"]


def test_recording_goes_on_while_a_flush_is_stuck(tmp_path):
    stuck, freed = threading.Event(), threading.Event()
    journal = JournalWriter(tmp_path, lambda: (stuck.set(), freed.wait()))
    recorder = Recorder(journal, History(), Console())
    recorder.record(Notice("a"))
    with ThreadPoolExecutor() as pool:
        flushes = [pool.submit(recorder.flush)]
        stuck.wait()
        recorder.record(Notice("b"))
        flushes.append(pool.submit(recorder.flush))
        freed.set()
    assert [flush.result() for flush in flushes] == [None, None]
    assert notices(tmp_path) == ["a", "b"]


def test_a_long_outage_leaves_one_torn_file_and_then_none(tmp_path, monkeypatch):
    writer = JournalWriter(tmp_path, lambda: None)
    with monkeypatch.context() as outage:
        outage.setattr(paths, "write_file", tear)
        for text in texts(100):
            writer.add(Notice(text))
            with pytest.raises(OSError, match="No space"):
                writer.flush()
    assert (len(list(tmp_path.iterdir())), notices(tmp_path)) == (1, [])
    assert writer.flush() == 100
    assert (len(list(tmp_path.iterdir())), notices(tmp_path)) == (2, texts(100))


@pytest.mark.parametrize("seed", range(3))
def test_failing_writes_merges_and_deletions_lose_and_double_nothing(tmp_path, monkeypatch, seed):
    chance, unlink, failure_rate = random.Random(seed), Path.unlink, 0.4

    def store(path, content):
        if chance.random() < failure_rate:
            tear(path, content, chance.choice([0, 0.5, 1]))
        path.write_bytes(content)

    def delete(path, missing_ok):
        if chance.random() < failure_rate:
            raise OSError(errno.ESTALE, "Stale file handle")
        unlink(path, missing_ok)

    monkeypatch.setattr(segments, "_MERGE_EVERY", 4)
    monkeypatch.setattr(segments, "_FULL_BYTES", 3000)
    monkeypatch.setattr(paths, "write_file", store)
    monkeypatch.setattr(Path, "unlink", delete)
    writer, followed = JournalWriter(tmp_path, lambda: None), []
    for text in texts(300):
        writer.add(Notice(text))
        with suppress(OSError):
            assert writer.flush() == len(notices(tmp_path)) == int(text) + 1
        followed += notices(tmp_path, len(followed))
    failure_rate = 0
    writer.add(Notice("300"))
    writer.flush()
    assert followed + notices(tmp_path, len(followed)) == notices(tmp_path) == texts(301)
    assert len(list(tmp_path.iterdir())) < 16
