"""Token files, read in place and by range."""

import os

import numpy as np
import pytest

import shoal
from shoal.data.cache import reader
from shoal.data.examples import TokenExamples
from shoal.data.prepare import survey
from shoal.driver import resume
from shoal.driver.preflight import check_job
from shoal.storage import paths
from shoal.tracking.events import Launched
from support.examples import read, specs_of, write_megatron
from support.jobs import moe_job

pytestmark = pytest.mark.promise(8)


@pytest.fixture
def fetched(monkeypatch):
    """Every token file counts as large. The list gets the size of each read of one."""
    sizes, read_range = [], paths.read_range

    def counted(path, start, stop):
        sizes.append(stop - start)
        return read_range(path, start, stop)

    monkeypatch.setattr(reader, "_BLOCK_BYTES", 0)
    monkeypatch.setattr(survey, "SMALL_BYTES", 0)
    monkeypatch.setattr(survey, "_SAMPLE_BYTES", 64)
    monkeypatch.setattr(survey, "read_range", counted)
    monkeypatch.setattr(paths, "read_range", counted)
    return sizes


@pytest.mark.parametrize(("dtype", "sentences"), [("<u2", 1), ("<i4", 3)])
def test_every_window_has_the_boundaries_of_megatrons_index(folder, fetched, dtype, sentences):
    random = np.random.default_rng(0)
    lengths = random.pareto(1, (3000, sentences)).clip(0, 2000).astype(int)  # many are empty
    documents = [[random.integers(256, size=n) for n in document] for document in lengths]
    write_megatron("corpus", documents, dtype)
    ids = np.concatenate([sentence for document in documents for sentence in document])
    owners = np.arange(len(lengths)).repeat(lengths.sum(1))
    count = (len(ids) - 1) // 64
    batch = read(folder, range(count), train="corpus", seq_len=64)
    assert np.ravel(batch["inputs"]).tolist() == ids[: count * 64].tolist()
    assert np.ravel(batch["loss_mask"]).tolist() == (np.diff(owners) == 0)[: count * 64].tolist()


def test_a_host_reads_little_more_than_it_trains_on_and_nothing_is_copied(folder, fetched):
    lengths = np.random.default_rng(0).lognormal(5, 1, 20_000).astype(int) + 1
    write_megatron("corpus", [[np.ones(length)] for length in lengths])
    [spec] = specs_of(folder, train="corpus", seq_len=1024, shuffle=True)
    assert sum(fetched) < 5000
    fetched.clear()
    TokenExamples(spec, "train")(np.arange(100))
    assert sum(fetched) < 1.5 * (100 * 1024 * 2)
    assert sum(file.stat().st_size for file in (folder / "run").rglob("*.*")) < 5000


def test_a_file_that_changes_between_its_samples_is_noticed(folder, fetched):
    def checked(**data):
        return check_job(moe_job(folder, data={"train": "ids.bin", "end_token": 1} | data))

    np.arange(100_000).astype("u1").astype("<u2").tofile("ids.bin")
    (first := checked()).prepare_data()
    stages = [spec.model_dump(mode="json") for spec in first.specs]
    launch = Launched(1, "id", first.job.model_dump(), first.model, first.weights, stages, 0)
    assert resume.continued(checked(), launch, 2)[1] == []
    np.memmap("ids.bin", "<u2")[1234] = 7
    os.utime("ids.bin", (0, 1))
    with pytest.raises(shoal.JobError, match=r"ids\.bin has changed since the launch"):
        TokenExamples(first.specs[0], "train")(np.arange(1))
    with pytest.raises(shoal.JobError, match=r"was modified after .*data\.check_mtime: false"):
        resume.continued(checked(), launch, 2)
    assert resume.continued(checked(check_mtime=False), launch, 2)[1] == []
    np.memmap("ids.bin", "<u2")[0] = 7
    with pytest.raises(shoal.JobError, match="its fingerprint"):
        resume.continued(checked(check_mtime=False), launch, 2)


def test_an_id_past_the_vocabulary_is_named_even_between_the_samples(folder, fetched):
    ids = np.ones(100_000, "<u2")
    ids[1234] = 300
    ids.tofile("ids.bin")
    with pytest.raises(shoal.JobError, match="token id 300 at position 1234"):
        read(folder, [1], train="ids.bin", seq_len=1000)


def test_with_in_place_false_hosts_need_only_the_cache(folder, fetched):
    write_megatron("corpus", [[[3, 4, 5]], [[6, 7]]])
    [spec] = specs_of(folder, train="corpus", in_place=False)
    for file in folder.glob("corpus.*"):
        file.unlink()
    assert TokenExamples(spec, "train")(np.arange(1))["positions"].tolist() == [[0, 1, 2, 0]]


def test_padding_at_either_end_of_a_row_is_not_trained_on(folder):
    np.save("rows.npy", [[3, 4, 0, 0, 0], [0, 0, 0, 5, 6], [7, 0, 8, 9, 9]])
    batch = read(folder, range(3), train="rows.npy", pad_token=0)
    assert np.array(batch["targets"])[np.array(batch["loss_mask"])].tolist() == [4, 6, 0, 8, 9, 9]
    job = moe_job(folder, data={"train": "rows.npy", "seq_len": 4, "pad_token": 0})
    assert shoal.preview(job)["sources"][0]["scored_tokens"] == 6
    notices = check_job(moe_job(folder, data={"train": "rows.npy", "seq_len": 4})).notices
    assert "if it is padding, set data.pad_token: 0" in notices[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("corpus.bin", 4), "it has 4 bytes, but its index describes 10"),
        (lambda: os.truncate("corpus.idx", 40), r"corpus\.idx: it is cut short"),
        (lambda: os.truncate("corpus.idx", 0), "not Megatron's mmap index"),
    ],
)
def test_a_damaged_megatron_pair_is_named(folder, damage, message):
    write_megatron("corpus", [[[3, 4, 5]], [[6, 7]]])
    damage()
    with pytest.raises(shoal.JobError, match=message):
        specs_of(folder, train="corpus")
