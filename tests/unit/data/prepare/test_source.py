"""The token cache: what is made once, what is made again, and what it says it holds."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shoal
from shoal.data.ingest.conventions import Vocabulary
from shoal.data.ingest.tokenize import Encoder
from shoal.data.prepare import tasks, tokenizing
from shoal.data.sources import token_source
from shoal.data.tokenizers import load_tokenizer
from shoal.driver import resume
from shoal.driver.preflight import check_job
from shoal.job.data import Data
from shoal.tracking.events import Launched
from support.chats import write_tokenizer
from support.examples import shards_in, specs_of, tokens_of
from support.jobs import moe_job

TEXTS = [f"the square of {n} is {n * n}" for n in range(300)]
IDS = [token for text in TEXTS for token in (*text.encode(), 256)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def tokens(folder, monkeypatch):
    """Prepares `a.jsonl` in a shared cache, with a task for each kilobyte."""
    monkeypatch.setattr(tokenizing, "SMALLEST_TASK_BYTES", 1000)
    write(folder / "a.jsonl", [{"text": text} for text in TEXTS])
    return lambda **data: tokens_of(
        specs_of(folder, model={"vocab_size": 300}, **{"train": "a.jsonl", "cache": "c"} | data)[0]
    )


def test_an_unchanged_file_is_not_read_again_and_a_moved_one_is_not_tokenized(
    folder, tokens, monkeypatch
):
    assert tokens() == IDS
    assert len(made := shards_in(folder / "c")) > 5
    monkeypatch.setattr(Encoder, "encode", None)
    shutil.copy("a.jsonl", "b.jsonl")
    assert tokens(train="b.jsonl") == IDS
    monkeypatch.setattr(tokenizing, "read_records", None)
    assert tokens(seq_len=9) == IDS
    assert shards_in(folder / "c") == made


def test_the_fingerprint_does_not_depend_on_how_the_files_are_divided(folder, tokens):
    def fingerprint(train):
        return specs_of(folder, train=train)[0].fingerprints["train"]

    (folder / "a.jsonl.gz").write_bytes(gzip.compress((folder / "a.jsonl").read_bytes()))
    write(folder / "swapped.jsonl", [{"text": text} for text in (*TEXTS[1:], TEXTS[0])])
    assert fingerprint("a.jsonl") == fingerprint("a.jsonl.gz") != fingerprint("swapped.jsonl")


def test_runs_that_read_records_differently_keep_their_own_entries(folder, monkeypatch):
    def tokens(pad_token):
        return tokens_of(specs_of(folder, train="a.jsonl", cache="c", pad_token=pad_token)[0])

    write(folder / "a.jsonl", [{"input_ids": [1, 2, 3]}])
    assert (tokens(1), tokens(3)) == ([2, 3], [1, 2])
    monkeypatch.setattr(tokenizing, "read_records", None)
    assert (tokens(1), tokens(3)) == ([2, 3], [1, 2])


def test_other_content_or_another_tokenizer_gives_other_tokens(folder, tokens):
    assert tokens() == IDS
    assert tokens(end_token=1) == [1 if token == 256 else token for token in IDS]
    assert tokens(tokenizer=write_tokenizer(folder / "tok")) != IDS
    (folder / "a.jsonl").write_text((folder / "a.jsonl").read_text().replace("s", "z"))
    assert tokens() == [ord("z") if token == ord("s") else token for token in IDS]


@pytest.mark.parametrize("pattern", ["shards/*.tokens", "shards/*.json", "inputs/*", "manifests/*"])
def test_an_entry_that_is_cut_short_is_made_again(folder, tokens, pattern):
    tokens()
    for file in folder.glob(f"c/v1/{pattern}"):
        file.write_bytes(file.read_bytes()[:10])
    assert tokens() == IDS


def test_runs_that_build_at_once_agree(folder, tokens):
    def build(_):
        source = token_source(
            Data(train="a.jsonl", cache="c", seq_len=9999), "train", Vocabulary(300)
        )
        source.cache.publish()
        return source.open().example(0).tokens.tolist()

    assert list(ThreadPoolExecutor(4).map(build, range(4))) == [IDS] * 4
    assert not list(folder.rglob("*.partial"))


def test_a_bad_record_in_a_later_part_has_its_own_line_and_leaves_no_cache(folder, tokens):
    write(folder / "a.jsonl", [{"text": text} for text in (*TEXTS[:249], 7, *TEXTS[249:])])
    with pytest.raises(shoal.JobError, match=r"a\.jsonl, line 250: "):
        tokens()
    assert not (folder / "c").exists()
    assert tokens(skip_bad_records=True) == IDS
    with pytest.raises(shoal.JobError, match="line 250"):
        tokens()


def test_a_large_source_is_left_for_the_cluster_unless_the_cache_has_it(
    folder, tokens, monkeypatch
):
    monkeypatch.setattr(tasks, "QUICK_S", 0)
    stages = [{"name": "only", "epochs": 1}]
    job = moe_job(
        folder,
        data={"train": "a.jsonl", "cache": "c"},
        stages=stages,
        tracking={"trace_steps": [10, 12]},
    )
    assert len(check_job(job, defer=True).sources.unprepared) == 1
    assert "planned as one step" in shoal.plan(job)["notices"][0]
    assert shoal.preview(job)["sources"][0]["tokens"] == len(IDS)
    checked = check_job(job, defer=True)
    assert (checked.sources.unprepared, checked.specs[0].steps) == ([], -(-(len(IDS) - 1) // 80))


def test_another_job_is_refused_before_its_data_is_prepared(folder, tokens, monkeypatch):
    def continued(**changes):
        job = moe_job(folder, data={"train": "a.jsonl"}, **changes)
        return resume.continued(check_job(job, defer=True), launch, 2)

    first = check_job(moe_job(folder))
    stages = [spec.model_dump(mode="json") for spec in first.specs]
    launch = Launched(1, "id", first.job.model_dump(), first.model, first.weights, stages, 0)
    monkeypatch.setattr(tasks, "QUICK_S", 0)
    assert continued()[0].sources.unprepared
    with pytest.raises(shoal.JobError, match="seed was 0 and is now 1"):
        continued(seed=1)


@pytest.mark.parametrize(
    ("cache", "message"), [("hdfs://a/b", "or begin with s3://"), ("a.jsonl", "is not a folder")]
)
def test_a_cache_that_cannot_be_written_is_refused_at_once(folder, tokens, cache, message):
    with pytest.raises(shoal.JobError, match=f"data.cache = .*{message}"):
        shoal.run(moe_job(folder, data={"train": "a.jsonl", "cache": cache}))
    assert not (folder / "run").exists()


@pytest.mark.parametrize(
    ("name", "content", "notice"),
    [
        ("a.csv", "Exported\nid,text\n1,a\n2,b\n", "1 rows above a CSV header are left out"),
        ("a.jsonl", '{"input_ids": [5, 6, 0, 0, 0, 0]}\n', "set data.pad_token"),
    ],
)
def test_what_a_reader_counts_reaches_the_user(folder, name, content, notice):
    (folder / name).write_text(content)
    assert notice in check_job(moe_job(folder, data={"train": name})).notices[0]


def test_stages_share_a_source_and_evaluating_on_it_gets_a_notice(folder, tokens):
    stages = [{"name": str(n), "steps": 1, "data": {"batch_size": n}} for n in (1, 2)]
    checked = check_job(
        moe_job(folder, data={"train": "a.jsonl", "eval": "*.jsonl"}, stages=stages)
    )
    first, second = (checked.sources.of(spec.data) for spec in checked.specs)
    assert first["train"] is second["train"]
    assert "a.jsonl is trained on too" in checked.notices[0]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_the_base_models_end_token_separates_documents_for_an_instruct_model(folder, name):
    tokenizer = write_tokenizer(folder / "tok")
    [ids] = load_tokenizer(str(tokenizer)).encode([text := "ab<|endoftext|>cd"])
    (folder / "a.txt").write_text(text)
    write(folder / "a.jsonl", [{"input_ids": ids.tolist()}])
    job = moe_job(folder, data={"train": name, "tokenizer": tokenizer}, model={"vocab_size": 300})
    assert shoal.preview(job)["sources"][0]["documents"] == 2


def test_whole_records_are_packed_tightly_and_the_padding_is_reported(folder):
    lengths = np.random.default_rng(0).integers(2, 200, 500).tolist()
    write(folder / "a.jsonl", [{"prompt": "q", "completion": "a" * (n - 2)} for n in lengths])
    data = {"train": "a.jsonl", "seq_len": 255, "shuffle": False}
    job = moe_job(folder, data=data, stages=[{"name": "only", "steps": 100}])
    found = shoal.preview(job, examples=400)
    [source] = found["sources"]
    rows = found["examples"][: source["examples"]]
    scored = [len(run["text"]) for row in rows for _, run in row["documents"]]
    assert sorted(scored) == sorted(n - 2 + len("<|endoftext|>") for n in lengths)
    assert source["padding_share"] == pytest.approx(1 - sum(lengths) / (256 * len(rows)))
    assert source["padding_share"] < 0.02
