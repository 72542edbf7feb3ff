"""Saves of one host, with frozen parts. tests/end_to_end/test_frozen_parts.py has several."""

import errno
import io
import json
import os
import resource
import shutil
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from shoal.checkpoint import commits, frozen
from shoal.checkpoint.reader import StoredModel
from shoal.errors import LeaseLost, RunFailed, StorageError
from shoal.rundir import lease
from shoal.rundir.directory import RunDirectory
from shoal.worker.channel import Channel
from shoal.worker.checkpointer import CheckpointDamaged, Checkpointer
from support.bytes_read import bytes_read
from support.hub_folders import assert_bit_identical

# After an error, Orbax closes its event loop with the other reads or writes still under way.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
ALONE = SimpleNamespace(
    reduce=lambda value, combine: combine([value]),
    first=lambda value: value,
    barrier=lambda: None,
    broadcast=lambda value: value,
)
SIZES = {"a": 1 << 14, "b": 1 << 14, "small": 8, "trained": 8}
RANDOM = np.random.default_rng(0)
MODEL = {name: RANDOM.normal(size=size).astype(np.float32) for name, size in SIZES.items()}


class Run:
    def __init__(self, directory, held):
        self.directory, self.checkpoints, self.lease = directory, directory.checkpoints, held
        self.reports, self.generations = io.StringIO(), 0

    def worker(self, *frozen_arrays):
        self.generations += 1
        self.lease.fence(self.generations)
        channel = Channel(self.reports)
        worker = Checkpointer(self.checkpoints, self.lease, self.generations, channel, ALONE)
        worker.freeze(frozen_arrays)
        return worker

    def save(self, worker, step, model=MODEL, commit=True):
        worker.save(step, jax.device_put(model), {}, False, lambda: None)
        worker.wait()
        if commit:
            saved = json.loads(self.reports.getvalue().splitlines()[-1])
            commits.commit(self.checkpoints, step, [saved["checksum"]])
        return self.checkpoints / str(step)

    def parts(self, kept=None):
        if kept:
            commits.delete(commits.unused_parts(self.checkpoints, kept))
        return [part.name for part in frozen.stored_parts(self.checkpoints)]


@pytest.fixture
def run(tmp_path):
    directory = RunDirectory(tmp_path / "run")
    directory.create()
    with lease.hold(directory.lease, 1) as held:
        yield Run(directory, held)


def stored(folder):
    assert commits.find_damage(folder) is None
    return {path: a.read() for path, a in StoredModel("", folder, 0, []).arrays().items()}


def files_in(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


def test_frozen_arrays_are_written_once_and_restore_on_another_mesh(run):
    run.save(run.worker("a", "b"), 1)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    wanted = {
        n: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for n, a in MODEL.items()
    }
    restarted = run.worker()
    model, _ = restarted.restore(1, wanted, {})
    assert {array.sharding for array in model.values()} == {sharding}

    restarted.freeze(["a", "b"])
    second = run.save(restarted, 2, model | {"trained": model["trained"] + 1})
    assert run.parts() == ["1-1-1"]
    assert sum(file.stat().st_size for file in files_in(second)) < MODEL["a"].nbytes / 8
    assert_bit_identical(stored(second), MODEL | {"trained": MODEL["trained"] + 1})


def test_workers_that_resume_from_a_snapshot_keep_the_frozen_parts_of_the_last_checkpoint(run):
    run.save(run.worker("a", "b"), 1)
    resumed = run.worker("a", "b")
    resumed.follow(1)
    assert_bit_identical(stored(run.save(resumed, 2)), MODEL)
    assert run.parts() == ["1-1-1"]


def test_a_part_lasts_while_its_arrays_are_frozen_and_a_kept_checkpoint_needs_it(run):
    worker, changed = run.worker("a"), MODEL | {"a": MODEL["a"] + 1}
    run.save(worker, 1)
    worker.freeze(["a", "b"])
    run.save(worker, 2)
    worker.freeze(["b"])
    run.save(worker, 3, changed)
    worker.freeze(["a", "b"])
    run.save(worker, 4, changed, commit=False)
    assert run.parts(kept=[2, 3]) == ["1-1-1", "2-1-1", "4-1-1"]
    assert_bit_identical(stored(run.checkpoints / "2"), MODEL)
    assert run.parts(kept=[3]) == ["2-1-1", "4-1-1"]
    assert_bit_identical(stored(run.checkpoints / "3"), changed)

    (run.checkpoints / "3/frozen.json").write_text("[]")  # nothing is deleted on its word
    assert run.parts(kept=[3]) == ["2-1-1", "4-1-1"]


@pytest.mark.parametrize("frozen_arrays", [["small"], SIZES])
def test_a_checkpoint_is_whole_if_little_or_everything_is_frozen(run, frozen_arrays):
    folder = run.save(run.worker(*frozen_arrays), 1)
    assert json.loads((folder / "shoal-commit.json").read_text())["format"] == 3
    assert run.parts() == []
    assert_bit_identical(stored(folder), MODEL)


def test_damage_to_any_file_is_found_and_a_part_that_is_lost_is_written_again(run):
    worker = run.worker("a", "b")
    folder, part = run.save(worker, 1), run.directory.root / "frozen/1-1-1"
    for file in [*files_in(part), *files_in(folder)]:
        intact = file.read_bytes()
        file.write_bytes(intact[:-1] + b"\1")
        damage = commits.screen(folder)
        assert damage, file
        assert ("the frozen weights" in damage) == file.is_relative_to(part), file
        file.unlink()
        assert commits.find_damage(folder)
        file.write_bytes(intact)

    shutil.rmtree(part / "model")
    assert_bit_identical(stored(run.save(worker, 2)), MODEL)
    assert "is missing, so they are written again" in run.reports.getvalue()


def test_a_stale_generation_leaves_the_committed_part_alone(run):
    stale = run.worker("a", "b")
    run.save(stale, 1, MODEL | {"a": MODEL["a"] + 1}, commit=False)
    folder = run.save(run.worker("a", "b"), 1)
    with pytest.raises(LeaseLost):
        run.save(stale, 1)
    assert run.parts(kept=[1]) == ["1-1-2"]
    assert_bit_identical(stored(folder), MODEL)


def test_parts_go_with_a_checkpoint_that_is_adopted_or_moved_aside(run, tmp_path):
    commits.adopt(run.save(run.worker("a", "b"), 1), tmp_path / "other/checkpoints")
    aside = run.directory.move_aside()
    assert_bit_identical(stored(aside / "checkpoints/1"), MODEL)
    shutil.rmtree(aside)
    assert_bit_identical(stored(tmp_path / "other/checkpoints/1"), MODEL)


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_save_is_a_storage_error_and_the_next_save_removes_its_files(run):
    run.save(run.worker("a"), 1)
    run.save(run.worker(), 2, commit=False)  # the coordinator may yet commit this one
    (run.save(run.worker("b"), 3, commit=False) / "shoal-checksums-0.json").write_text("")
    worker = run.worker()
    with files_limited_to(30_000), pytest.raises(StorageError, match=r"^File too large$"):
        run.save(worker, 9)
    assert worker.is_saving
    assert "while saving step 9: File too large" in run.reports.getvalue()
    assert len(list(run.checkpoints.glob("9*"))) == 1

    # A real worker's process ends here. This one's writes go on, so move out of their way.
    run.checkpoints = run.checkpoints.rename(run.checkpoints.with_name("as-left"))
    run.save(run.worker(), 4)
    assert {folder.name for folder in run.checkpoints.iterdir()} == {"1", "2", "4"}
    assert run.parts() == ["1-1-1"]
    assert_bit_identical(stored(run.checkpoints / "1"), MODEL)


def test_a_worker_is_saving_until_it_has_sent_saved(run, monkeypatch):
    worker, written = run.worker(), threading.Event()
    monkeypatch.setattr(commits, "record_checksums", lambda *_: int(written.wait()))
    assert not worker.is_saving
    worker.save(1, jax.device_put(MODEL), {}, False, lambda: None)
    was_saving = worker.is_saving
    written.set()
    worker.wait()
    assert (was_saving, worker.is_saving, "Saved" in run.reports.getvalue()) == (True, False, True)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.EACCES])
def test_storage_that_fails_is_not_taken_for_damage(run, monkeypatch, code):
    def fail(path):
        raise OSError(code, os.strerror(code), str(path))

    run.save(worker := run.worker(), 1)
    with monkeypatch.context() as patch:
        patch.setattr(commits, "_checksum", fail)
        with pytest.raises(StorageError, match=f"^{os.strerror(code)}$"):
            worker.restore(1, jax.device_put(MODEL), {})
    assert "Damaged" not in run.reports.getvalue()


@pytest.mark.promise(2)
@pytest.mark.parametrize("where", ["checkpoints/1", "frozen/1-1-1"])
@pytest.mark.parametrize("harm", ["flip", "truncate", "delete"])
def test_damaged_chunks_are_reported_and_never_restored(run, where, harm):
    folder = run.save(run.worker("a"), 1)
    [file] = (run.directory.root / where).rglob("chunks-*")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    {
        "flip": lambda: file.write_bytes(content),
        "truncate": lambda: os.truncate(file, 100),
        "delete": file.unlink,
    }[harm]()
    with pytest.raises(CheckpointDamaged) as caught:
        run.worker().restore(1, jax.device_put(MODEL), {})
    report = json.loads(run.reports.getvalue().splitlines()[-1])
    assert (report["step"], report["reason"]) == (1, str(caught.value))
    assert report["reason"] == commits.screen(folder)
    assert ("the frozen weights" in report["reason"]) == where.startswith("frozen")

    def as_pretrained():
        (model := StoredModel("", folder, 1, [])).verify(0, 1)
        return [array.read() for array in model.arrays().values()]

    with pytest.raises(RunFailed, match="its checkpoint 1 is damaged"):
        as_pretrained()


def test_a_model_of_another_shape_is_no_damage(run):
    run.save(run.worker(), 1)
    with pytest.raises(ValueError, match="not compatible"):
        run.worker().restore(1, jax.device_put(MODEL | {"a": MODEL["small"]}), {})


def test_a_save_reads_no_array_back_and_a_restore_reads_each_once(run):
    model = {"a": RANDOM.normal(size=(8, 1 << 18)).astype(np.float32)}
    run.worker().restore(int(run.save(run.worker(), 1).name), jax.device_put(MODEL), {})  # imports
    start = bytes_read()
    folder = run.save(run.worker(), 2, model)
    saved = bytes_read()
    restored, _ = run.worker().restore(2, jax.device_put(model), {})
    loaded, size = bytes_read(), sum(file.stat().st_size for file in files_in(folder))
    assert commits.find_damage(folder, limit=size - 1000) is None  # the screen of a large one
    assert saved - start < 0.02 * size
    assert 0.99 * size < loaded - saved < 1.02 * size
    assert bytes_read() - loaded < 0.02 * size
    assert_bit_identical(jax.device_get(restored), model)


def test_a_checkpoint_of_format_2_is_verified_and_its_part_serves_on(run):
    def write(folder, *names):
        arrays = ocp.args.StandardSave(jax.device_put({name: MODEL[name] for name in names}))
        ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(
            folder, ocp.args.Composite(model=arrays)
        )
        return folder

    part = write(run.directory.root / "frozen/1-0-1", "a")
    folder = write(run.checkpoints / "1", "b", "small", "trained")
    frozen.write_references(
        folder, [frozen.FrozenPart(part.name, ["a"], [commits.record_checksums(part, 0)])]
    )
    marker = {"format": 2, "step": 1, "manifests": [commits.record_checksums(folder, 0)]}
    (folder / "shoal-commit.json").write_text(json.dumps(marker))

    model, _ = (worker := run.worker("a")).restore(1, jax.device_put(MODEL), {})
    assert_bit_identical(stored(run.save(worker, 2, model)), MODEL)
    assert run.parts() == ["1-0-1"]
    file = max(files_in(part), key=lambda file: file.stat().st_size)
    file.write_bytes(bytes(file.stat().st_size))
    for step in (1, 2):
        with pytest.raises(CheckpointDamaged, match="the frozen weights"):
            run.worker().restore(step, jax.device_put(MODEL), {})
