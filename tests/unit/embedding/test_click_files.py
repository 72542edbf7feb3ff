"""Parquet and CSV files as people have them."""

import gzip

import pyarrow as pa
import pyarrow.parquet
import pytest

import shoal
from shoal.job.data import Data
from shoal_trainers.embedding.clicks.records import Records, record_type
from shoal_trainers.embedding.clicks.task import Clicks
from shoal_trainers.embedding.config import ClicksConfig
from support.clicks import clicks_job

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


def read(file):
    config = ClicksConfig.model_validate(MODEL)
    Clicks(config).source(Data(train=str(file)), "train").prepare(file.parent, map)
    records = Records.open(record_type(config), file.parent).records
    return {name: records[name].tolist() for name in records.dtype.names}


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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", CSV.encode()),
        ("LOG.CSV", CSV.replace("\n", "\r\n \r\n").encode("utf-8-sig")),
        ("log.tsv", CSV.replace(",", "\t").encode("utf-16")),
        ("log.csv", CSV.replace(",", "; ").replace("ü", "u\u0308").encode()),
        ("log.csv", CSV.replace("1,3,", "True,3.0,").replace("0,,", "0,NA,").encode()),
        ("log.csv.gz", gzip.compress(CSV.encode())),
    ],
    ids=["plain", "windows", "utf-16", "semicolons", "pandas", "gzip"],
)
def test_csv_gives_the_same(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,10,,,,", "row 4, column 'user': the id 10 is past model.tables.ids.rows = 10"),
        ("1,-3,,,,", "the id -3 is negative"),
        ("1,ann,,,,", "'ann' is not an id; for other values set model.tables.ids.hashed: true"),
        ("2,1,,,,", "row 4, column 'clicked': '2' is not a label"),
        ("1,1,1|2|3,1|1|1,,", "it has 3 values, and max_ids = 2"),
        ("1,1,1|2,1,,", "an id of 'seen' has no weight"),
        ("1,1,1,1|2,,", "a weight has no id in 'seen'"),
        ('1,1,"[1, 2]",1|1,,', "without brackets"),
        ('1,1,,,,"1,5"', "column 'price': '1,5' is not a number"),
        ("1,1", "Row #5: Expected 6 columns, got 2"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, row, message):
    (file := tmp_path / "log.csv").write_text(CSV + row + "\n")
    with pytest.raises(shoal.JobError, match=f"log.csv.*{message}"):
        read(file)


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
