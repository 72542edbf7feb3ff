"""The folders of `tests/inputs` that Shoal 0.1 misread or refused, each with its right value."""

import shutil

import pytest

import shoal
from support.examples import documents_of
from support.jobs import ROOT

pytestmark = pytest.mark.promise(8)


@pytest.fixture
def preview(folder):
    def preview(case, examples=1, **data):
        shutil.copytree(ROOT / "tests/inputs" / case, folder, dirs_exist_ok=True)
        overrides = {f"data.{key}": value for key, value in data.items()}
        found = shoal.preview(shoal.load_job("job.yaml", overrides), examples=examples)
        assert not (folder / "runs").exists()
        about_data = [notice for notice in found["notices"] if notice.startswith("data.")]
        return found["sources"][0], found["examples"], about_data

    return preview


def test_a_dataset_card_is_left_out(preview):
    source, _, [notice] = preview("dataset-card-trained-on")
    assert source["documents"] == 3
    assert "left out 1 file (README.md)" in notice


def test_llmcs_header_is_not_tokens(preview):
    source, examples, _ = preview("llmc-header")
    assert source["tokens"] == 2000
    assert examples[0]["inputs"][:5] == [50256, 464, 26450, 1364, 13]


def test_a_completion_sees_the_end_of_a_prompt_that_does_not_fit(preview):
    _, examples, [notice] = preview("prompt-longer-than-window", examples=6)
    assert "2 of its 2 records do not fit" in notice
    assert [example["loss_mask"][-1] for example in examples] == [True] * 6
    [[prompt, completion]] = examples[0]["documents"]
    assert (len(prompt["text"]), prompt["text"][-6:], prompt["scored"]) == (12, "sail? ", False)
    assert completion == {"text": "Yes.<|endoftext|>", "scored": True}


def test_a_bad_record_stops_the_launch_unless_it_may_be_skipped(preview):
    with pytest.raises(shoal.JobError, match=r"docs\.jsonl, line 2: .*data\.skip_bad_records"):
        preview("lone-surrogate")
    source, _, [notice] = preview("lone-surrogate", skip_bad_records=True)
    assert (source["documents"], source["skipped_records"]) == (2, 1)
    assert "1 bad record is skipped" in notice


@pytest.mark.parametrize("ending", [None, "", ".bin", ".idx"])
def test_megatrons_index_gives_the_documents(preview, ending):
    [prefix] = (file.stem for file in (ROOT / "tests/inputs/megatron-idx/corpus").glob("*.bin"))
    train = "corpus" if ending is None else f"corpus/{prefix}{ending}"
    _, examples, notices = preview("megatron-idx", train=train)
    assert (documents_of(examples), notices) == ([[3, 4, 5], [6, 7, 8], [9, 10]], [])


@pytest.mark.parametrize("case", ["dolma-headerless-npy", "parquet-token-ids"])
def test_other_trainers_token_ids(preview, case):
    _, examples, notices = preview(case)
    assert (documents_of(examples), notices) == ([[3, 4, 5, 1], [6, 7, 8, 1], [9, 10, 1]], [])


@pytest.mark.parametrize(
    ("case", "data", "documents"),
    [
        ("zstd-long-window", {}, 3),
        ("clicks-tsv-stray-quote", {}, 4),
        ("clicks-tsv-stray-quote", {"train": "one-quote.tsv"}, 5),
        ("clicks-no-header", {"column_names": ["label", "I1", "I2", "C1"]}, 3),
    ],
)
def test_every_record_is_read(preview, case, data, documents):
    assert preview(case, **data)[0]["documents"] == documents


@pytest.mark.parametrize("name", ["clicks.csv", "decimal-comma.csv", "sep-line.csv"])
def test_a_spreadsheets_prices(preview, name):
    source, examples, _ = preview("clicks-spreadsheet-csv", examples=2, train=name, shuffle=False)
    assert source["documents"] == 2
    assert [example["numeric"][0] for example in examples] == pytest.approx([3.25, 19.99])
