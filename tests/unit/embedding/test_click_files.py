"""Parquet and CSV files as people have them."""

import gzip

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet
import pytest
import yaml

import shoal
from shoal.job.data import Data
from shoal_trainers.embedding.clicks.source import ClickSource
from shoal_trainers.embedding.config import ClicksConfig
from support.clicks import clicks_job
from support.jobs import ROOT

MODEL = {
    "label": "clicked",
    "tables": [{"name": "ids", "rows": 10}, {"name": "towns", "rows": 1000, "hashed": True}],
    "features": [
        {"column": "user", "table": "ids"},
        {"column": "seen", "table": "ids", "max_ids": 2, "weights": "seconds"},
        {"column": "town", "table": "towns"},
    ],
    "numeric": ["price"],
}
HEADER = "clicked,user,seen,seconds,town,price\n"
CSV = HEADER + "1,3,4|5,0.5|2,Zürich,1.5\n0,,,,,\n0,9,7,1,12,-2\n"
COLUMNS = {
    "clicked": [True, False, False],
    "user": [3, None, 9],
    "seen": [[4, 5], None, [7]],
    "seconds": [[0.5, 2], [], [1]],
    "town": pa.array(["Zürich", None, "12"]).dictionary_encode(),
    "price": [1.5, None, -2],
}


def source(path, model=MODEL, **data):
    return ClickSource(ClicksConfig.model_validate(model), Data(**data), "data.train", 1, str(path))


def values(found, folder):
    found.prepare(folder, map)
    corpus = found.corpus(folder)
    records = getattr(corpus, "whole", corpus).records
    return {name: records[name].tolist() for name in records.dtype.names}


def read(file, model=MODEL, **data):
    return values(source(file, model, **data), file.parent)


def from_inputs(name, **data):
    file = ROOT / "tests/inputs" / name
    return source(file, yaml.safe_load(file.with_name("job.yaml").read_text())["model"], **data)


EXPECTED = {
    "label": [1, 0, 0],
    "numeric": [[1.5], [0], [-2]],
    "ids.feature_0": [[3], [-1], [9]],
    "ids.feature_1": [[4, 5], [-1, -1], [7, -1]],
    "weights.feature_1": [[0.5, 2], [0, 0], [1, 0]],
    "ids.feature_2": [[848], [-1], [787]],  # stored tables depend on these
}


def test_parquet_gives_its_values(tmp_path):
    pyarrow.parquet.write_table(pa.table(COLUMNS), tmp_path / "log.parquet")
    assert read(tmp_path / "log.parquet") == EXPECTED


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_file, pyarrow.ipc.new_stream])
def test_arrow_gives_the_same(tmp_path, writer):
    table = pa.table(COLUMNS)
    with writer(tmp_path / "log.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=2)
    assert read(tmp_path / "log.arrow") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", CSV.encode()),
        ("LOG.CSV", CSV.replace("\n", "\r\n \r\n").encode("utf-8-sig")),
        ("log.tsv", CSV.replace(",", "\t").encode("utf-16")),
        ("log.csv", CSV.replace(",", "; ").replace("ü", "u\u0308").encode()),
        ("log.csv", CSV.replace("1,3,", "True,3.0,").replace("0,,", "0,NA,").encode()),
        ("log.csv.gz", gzip.compress(CSV.encode())),
        ("log.csv", CSV.replace(",", ";").replace(".", ",").replace("1;3", "1,00;3,00").encode()),
    ],
    ids=["plain", "windows", "utf-16", "semicolons", "pandas", "gzip", "decimal commas"],
)
def test_csv_gives_the_same(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,10,,,,", "line 5, column 'user': the id 10 is past model.tables.ids.rows = 10"),
        ("1,-3,,,,", "the id -3 is negative"),
        ("1,ann,,,,", "'ann' is not an id; for other values set model.tables.ids.hashed: true"),
        ("2,1,,,,", "line 5, column 'clicked': '2' is not a label"),
        ("1,1,1|2|3,1|1|1,,", "it has 3 values, and max_ids = 2"),
        ("1,1,1|2,1,,", "an id of 'seen' has no weight"),
        ("1,1,1,1|2,,", "a weight has no id in 'seen'"),
        ('1,1,"[1, 2]",1|1,,', "without brackets"),
        ("1,1,,,,cheap", "column 'price': 'cheap' is not a number"),
        ("1,1", "line 5: it has 2 cells, and the header has 6"),
    ],
)
def test_a_bad_row_is_named_or_skipped(tmp_path, row, message):
    (file := tmp_path / "log.csv").write_text(CSV + row + "\n")
    with pytest.raises(shoal.JobError, match=f"log.csv.*{message}.*data.skip_bad_records"):
        read(file)
    assert read(file, skip_bad_records=True) == EXPECTED


def test_skipped_rows_titles_and_other_files_are_counted(tmp_path):
    bad = "1,ann,,,,x\n1,bob,,,,\n1,1,,,,x\n"
    (tmp_path / "log.csv").write_text("May's clicks\n" + CSV.replace("0,9", bad + "0,9"))
    (tmp_path / "README.md").write_text("About the log")
    (tmp_path / "_SUCCESS").touch()
    found = source(tmp_path, skip_bad_records=True)
    assert (found.rows, values(found, tmp_path)) == (3, EXPECTED)
    files, titles, skipped, _ = found.notices()
    assert "README.md" in files
    assert "left out 1 row above a header" in titles
    assert "skipped 3 rows of 6" in skipped
    assert "log.csv, line 5, column 'price': 'x' is not a number" in skipped


def prices(folder, delimiter, cells, **model):
    rows = "".join('1,,,,,"{}"\n' for _ in cells)
    (file := folder / "log.csv").write_text((HEADER + rows).replace(",", delimiter).format(*cells))
    return [price for [price] in read(file, MODEL | model, skip_bad_records=True)["numeric"]]


@pytest.mark.parametrize(
    ("delimiter", "cells", "decimal", "expected"),
    [
        (",", ["1.125"], None, [1.125]),
        (",", ["1,125", "1,234.5"], None, [1125, 1234.5]),
        (",", ["1,125", "1,000,000"], None, [1125, 1e6]),
        ("\t", ["1.125", "1,125", "0,125"], None, [1125, 1.125, 0.125]),
        (";", ["1.125", "0.5"], None, [1.125, 0.5]),
        (";", ["1.234,5", "1\u202f234,5", "\u22121,5E+2"], None, [1234.5, 1234.5, -150]),
        (";", ["1.125", "1,125"], ",", [1125, 1.125]),
        (";", ["1.125", "1,125"], ".", [1.125, 1125]),
    ],
)
def test_the_file_or_the_job_gives_the_decimal_mark(tmp_path, delimiter, cells, decimal, expected):
    assert prices(tmp_path, delimiter, cells, decimal=decimal) == expected


@pytest.mark.parametrize(
    ("delimiter", "cells"), [(",", ["1,125"]), (";", ["1.125"]), (",", ["1.125", "1,5", "1.5"])]
)
def test_an_ambiguous_number_is_neither_guessed_nor_skipped(tmp_path, delimiter, cells):
    with pytest.raises(shoal.JobError, match=r"line 2, column 'price': in '1.125'.*model.decimal"):
        prices(tmp_path, delimiter, cells)


@pytest.mark.parametrize("name", ["clicks.csv", "decimal-comma.csv", "sep-line.csv"])
def test_a_spreadsheets_export(tmp_path, name):
    found = values(from_inputs(f"clicks-spreadsheet-csv/{name}"), tmp_path)
    assert found["label"] == [1, 0]
    assert found["numeric"] == [[3.25], [pytest.approx(19.99)]]


@pytest.mark.parametrize(
    ("name", "version", "expected"),
    [
        ("clicks.tsv", None, [1, 2, 3, 4]),
        ("one-quote.tsv", None, [1, 1, 2, 3, 4]),
        ("clicks.tsv", 1, [3, 4]),
        ("one-quote.tsv", 1, [1, 1]),
    ],
)
def test_a_stray_quote_swallows_rows_only_in_old_runs(tmp_path, name, version, expected):
    found = from_inputs(f"clicks-tsv-stray-quote/{name}", tokenization_version=version)
    assert values(found, tmp_path)["numeric"] == [[price] for price in expected]


def test_fingerprints_are_those_of_shoal_01(tmp_path):
    (file := tmp_path / "train.csv").write_text(CSV)
    assert (
        source(file).fingerprint
        == source(file, tokenization_version=1).fingerprint
        == "76b494029de366509490"
    )
    (tmp_path / "test.csv").write_text(CSV)
    (tmp_path / "_SUCCESS").write_text("{}")
    assert source(tmp_path).fingerprint == "76b494029de366509490"
    assert source(tmp_path, tokenization_version=1).fingerprint == "de61ea94baf5767e5cfa"
    stray = from_inputs("clicks-tsv-stray-quote/clicks.tsv", tokenization_version=1)
    assert stray.fingerprint == "c477c5058089ad9a07e2"


def test_a_file_without_a_header_needs_column_names(tmp_path):
    with pytest.raises(shoal.JobError, match=r"no column 'label'.*data.column_names"):
        from_inputs("clicks-no-header/day_0")
    named = from_inputs("clicks-no-header/day_0", column_names=["label", "I1", "I2", "C1"])
    found = values(named, tmp_path)
    assert (found["label"], found["numeric"]) == ([1, 0, 0], [[5, 0], [0, -1], [12, 3]])
    assert [row >= 0 for [row] in found["ids.feature_0"]] == [True, True, False]


@pytest.mark.parametrize("name", ["day_0.gz", "train.txt"])
def test_the_manuals_job_reads_criteos_files(tmp_path, name):
    manual = (ROOT / "docs/embedding.md").read_text().partition("#### Criteo")[2]
    job = yaml.safe_load(manual.split("```")[1].removeprefix("yaml"))
    rows = [["1", "5", "", *["-1"] * 11, *["68fd1e64"] * 25, ""], ["0", *[""] * 39]]
    content = "".join("\t".join(row) + "\n" for row in rows).encode()
    (file := tmp_path / name).write_bytes(gzip.compress(content) if ".gz" in name else content)
    found = read(file, job["model"], column_names=job["data"]["column_names"])
    assert found["label"] == [1, 0]
    assert found["numeric"] == [[5, 0, *[-1] * 11], [0] * 13]
    assert found["ids.feature_0"][0][0] >= 0 > found["ids.feature_0"][1][0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("price", "prices"), "no column 'price'; did you mean 'prices'"),
        (CSV.replace("town", "user"), "two columns are called 'user'"),
        (HEADER, "it has 0 rows"),
    ],
)
def test_a_bad_header_is_named(tmp_path, text, message):
    (file := tmp_path / "log.csv").write_text(text)
    with pytest.raises(shoal.JobError, match=message):
        read(file)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"pipelned": True}}, "did you mean .*pipelined"),
        ({"model": {"task": "rank"}}, "model.task = 'rank': should be next_word or clicks"),
        ({"model": {"label": "price"}}, "as an input too"),
        ({"model": {"features": [{"column": "a", "table": "b"}]}}, "features.0.table = 'b'"),
        ({"model": {"table_optimizer": {"lr": 1}}}, "objective.table_lr"),
        ({"model": {"table_optimizer": {"name": "sgd", "b1": 0.5}}}, "sgd has no such setting"),
        ({"data": {"tokenizer": "bytes"}}, "reads no text"),
        ({"mesh": {"expert": 2}, "cluster": {"devices_per_host": 2}}, "only data and fsdp"),
    ],
    ids=str,
)
def test_mistakes_in_the_job_are_named(tmp_path, changes, message):
    with pytest.raises(shoal.JobError, match=message):
        shoal.plan(clicks_job(tmp_path, **changes))


def test_the_plan_counts_parameters_without_accumulators(tmp_path):
    [stage] = shoal.plan(clicks_job(tmp_path))["stages"]
    dense = 3 + 4 * 4 + 1 + 1  # the features, the price and a bias
    assert stage["parameters"] == stage["trainable_parameters"] == 30 * 3 + 50 * 4 + dense


def test_missing_values_are_counted_by_column(tmp_path):
    (file := tmp_path / "a.csv").write_text(CSV + "1,3,4,1,Bern,n/a\n")
    [notice] = source(file).notices()
    assert "its 4 rows: 'price' in 2, 'user' in 1, 'seen' in 1, 'town' in 1." in notice
