import json
import os
import subprocess
import sys
import threading
import time

import pytest

import shoal
from shoal.checkpoint import commits
from shoal.errors import LeaseLost
from shoal.rundir import lease, requests
from shoal.rundir.directory import RunDirectory
from shoal.storage import json_files
from shoal.tracking.events import Measured, Notice, Stepped
from shoal.tracking.history import metric_rows
from shoal.tracking.journal import JournalWriter, read_journal


def write_notices(folder, texts):
    writer = JournalWriter(folder, lambda: None)
    for text in texts:
        writer.add(Notice(str(text)))
        writer.flush()


def notices(folder, after=0):
    return [entry.event.text for entry in read_journal(folder, after)]


def test_a_long_journal_has_few_files_and_a_follower_misses_nothing(tmp_path):
    writer = threading.Thread(target=write_notices, args=(tmp_path, range(1500)))
    writer.start()
    followed = []
    while writer.is_alive():
        followed += notices(tmp_path, len(followed))
    followed += notices(tmp_path, len(followed))
    assert followed == notices(tmp_path) == [str(n) for n in range(1500)]
    assert len(list(tmp_path.iterdir())) < 64


def test_files_torn_by_a_crash_cost_only_what_they_alone_held(tmp_path):
    write_notices(tmp_path, "abc")
    max(tmp_path.iterdir()).write_text('[[3,1.5,{"ki')
    (tmp_path / f"{1:010}-{3:010}.json").write_text("[[1,")  # a merge
    assert notices(tmp_path) == ["a", "b"]
    write_notices(tmp_path, "d")
    assert notices(tmp_path) == ["a", "b", "d"]


def test_metrics_hold_the_pass_that_counted(tmp_path):
    writer = JournalWriter(tmp_path, lambda: None)
    for step, loss in [(1, 9), (2, 8), (3, 7), (2, 6)]:
        writer.add(Stepped(step, "s", {"loss": loss}))
        if loss in (9, 8):
            writer.add(Measured(step, "s", {"eval/loss": -loss}))
    writer.flush()
    assert metric_rows(read_journal(tmp_path)) == [
        {"step": 1, "stage": "s", "loss": 9, "eval/loss": -9},
        {"step": 2, "stage": "s", "loss": 6},
    ]


def test_a_live_lease_refuses_and_a_released_one_does_not(tmp_path):
    with lease.hold(tmp_path, lease.wait_until_free(tmp_path)):
        with pytest.raises(shoal.JobError, match=f"live coordinator .process {os.getpid()}"):
            lease.wait_until_free(tmp_path)
        with pytest.raises(shoal.JobError, match="live coordinator"), lease.hold(tmp_path, 1):
            pass
    assert lease.wait_until_free(tmp_path) == 2


def test_a_holder_that_died_here_is_replaced_at_once(tmp_path):
    program = "import os, pathlib, shoal.rundir.lease as l\nwith l.hold(pathlib.Path(), 1)"
    subprocess.run([sys.executable, "-c", program + ": os._exit(0)"], cwd=tmp_path, check=True)
    assert not lease.is_held(tmp_path, 1)


def test_a_holder_elsewhere_is_replaced_when_its_lease_expires(tmp_path):
    json_files.write(
        path := tmp_path / "000001.json", {"machine": ["far", ""], "pid": 1, "born": 0}
    )
    assert lease.is_held(tmp_path, 1)
    os.utime(path, (0, time.time() - lease.EXPIRE_S + 0.5))
    assert lease.wait_until_free(tmp_path) == 2


def test_a_holder_that_was_replaced_writes_nothing_more(tmp_path):
    with lease.hold(tmp_path / "lease", 1) as first, lease.hold(tmp_path / "lease", 2):
        writer = JournalWriter(tmp_path / "journal", first.check)
        writer.add(Notice("late"))
        with pytest.raises(LeaseLost):
            writer.flush()
    assert notices(tmp_path / "journal") == []


def test_only_the_newest_generation_of_workers_may_save(tmp_path):
    with lease.hold(tmp_path, 1) as held:
        held.fence(1), held.check_generation(1), held.fence(2)
        with pytest.raises(LeaseLost):
            held.check_generation(1)
    assert lease.wait_until_free(tmp_path) == 2


def test_a_request_reaches_its_own_launch_once(tmp_path):
    requests.send(tmp_path, 1, {"stop": True})
    requests.send(tmp_path, 2, {"resize": 3})
    assert [requests.receive(tmp_path, 2) for _ in range(2)] == [[{"resize": 3}], []]


def commit(checkpoints, step):
    folder = checkpoints / str(step)
    for name in ("_METADATA", "ocdbt.process_0/d/a", "ocdbt.process_1/d/b"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    for host in range(2):
        commits.record_checksums(folder, host)
    commits.commit(checkpoints, step, 2)
    return folder


def test_every_flipped_bit_and_missing_file_is_found_by_some_host(tmp_path):
    folder = commit(tmp_path, 10)

    def damaged():
        return any(commits.find_damage(folder, share, 3) for share in range(3))

    for path in [path for path in folder.rglob("*") if path.is_file()]:
        sound = path.read_bytes()
        for place in range(len(sound)):
            path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
            assert damaged(), (path, place)
        path.unlink()
        assert damaged()
        path.write_bytes(sound)
        assert not damaged()


def test_pruning_spares_kept_steps_and_saves_under_way(tmp_path):
    for step in (5, 10, 15, 20):
        commit(tmp_path, step)
    for name in ("7.orbax-checkpoint-tmp", "25.orbax-checkpoint-tmp", "notes"):
        (tmp_path / name).mkdir()
    commits.delete(commits.withdraw(tmp_path, kept=[5, 15]))
    assert commits.committed_steps(tmp_path) == [5, 15]
    assert {p.name for p in tmp_path.iterdir()} == {
        "5",
        "15",
        "20",
        "25.orbax-checkpoint-tmp",
        "notes",
    }


def test_moving_a_run_aside_keeps_it_whole_and_leaves_other_files(tmp_path):
    directory = RunDirectory(tmp_path / "run")
    for text in ("first", "second"):
        directory.create()
        (directory.root / "job.yaml").touch()
        write_notices(directory.journal, [text])
        assert notices(directory.move_aside() / "journal") == [text]
    assert [path.name for path in directory.root.iterdir()] == ["job.yaml"]


def test_a_run_is_starting_until_its_first_coordinator_has_come_and_gone(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.create()
    assert shoal.Run(tmp_path).status()["state"] == "starting"
    with lease.hold(directory.lease, 1):
        assert shoal.Run(tmp_path).status()["state"] == "starting"
    assert shoal.Run(tmp_path).status()["state"] == "stopped"


def test_a_newer_format_or_no_run_at_all_is_named(tmp_path):
    with pytest.raises(shoal.JobError, match="holds no Shoal run"):
        shoal.Run(tmp_path).status()
    (tmp_path / "shoal-run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(shoal.JobError, match=r"format 99.* upgrade Shoal"):
        shoal.Run(tmp_path).metrics()
