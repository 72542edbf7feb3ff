"""CSV and TSV as programs and spreadsheets write them."""

import csv
import gzip
import io
import random

import pytest

from shoal.data.ingest import tables
from shoal.errors import JobError

CSV = "id,text,price\n1,Zürich,2\n2,hat,3\n"
ROWS = [("1", "Zürich", "2"), ("2", "hat", "3")]
NAMES = ("id", "text", "price")


@pytest.fixture(params=[1, 1 << 20], ids=["by-line", "whole"])
def read(tmp_path, monkeypatch, request):
    """Gives the rows, then the line and reason of each bad row, at two sizes of batch."""
    monkeypatch.setattr(tables, "_BLOCK", request.param)

    def read(content, names=NAMES, column_names=None):
        file, bad = tmp_path / "table.csv", []
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        with tables.open_csv(file, column_names, names) as table:
            batches = [*table.batches(names, lambda *fault: bad.append(": ".join(fault)))]
        rows = [tuple(row.values()) for batch in batches for row in batch.to_pylist()]
        return rows + [fault.removeprefix(f"{file}, ").partition(";")[0] for fault in bad]

    return read


FORMS = {
    "plain": CSV,
    "no last newline": CSV.strip(),
    "semicolons": CSV.replace(",", ";"),
    "pipes": CSV.replace(",", "|"),
    "unicode text": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac": CSV.replace("\n", "\r"),
    "gzip": gzip.compress(CSV.encode("utf-8-sig")),
    "sep line": "sep=:\n" + CSV.replace(",", ":"),
    "titles": "Prices, by town\nText\n,,\n" + CSV,
    "empty rows": "\n" + CSV.replace(",", ";").replace("\n", "\n;;\n \n;;;;\n"),
    "empty columns": CSV.replace("\n", ",,\n"),
    "only rows end in a comma": CSV.replace("\n", ",\n").replace("price,", "price"),
    "only the header does": CSV.replace("price", "price,"),
    "header's spelling": CSV.replace("id,text,price", 'ID, Text ,"Price\n"'),
    "space before a quote": CSV.replace("hat", ' "hat"'),
    "joined files": CSV.replace("2,hat", "id,text,price\n2,hat"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_rows(read, form):
    assert read(FORMS[form]) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_a_csv_writer_quoted_comes_back(read, delimiter, quoting):
    choose = random.Random(0).choices
    pieces = ["a", "é b", '"', ", ", ";", "\n", "\n\t"]
    rows = [(str(n), "".join(choose(pieces, k=n % 7)), "2") for n in range(60)]
    rows.append(("60", "a long, long line\n" * 20_000, "3"))
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [NAMES, *rows]
    )
    assert read(text.getvalue()) == rows


def test_a_single_column_keeps_its_delimiters_and_quotes(read):
    texts = ["a, b; c", "d,e\tf", '"Go," she said', '"open']
    content = "\n".join(["text", *texts, '"two\nlines, quoted"'])
    assert read(content, ["text"]) == [(text,) for text in [*texts, "two\nlines, quoted"]]


@pytest.mark.parametrize("last", ["cap", 'pipe 12"', '"cap'])
def test_stray_quotes_in_tsv_are_text(read, last):
    rows = [("a", '"red shoes', "x"), ("b", "hat", "y"), ("c", last, "z"), ("d", '"e', 'f"')]
    assert read("\n".join(map("\t".join, [NAMES, *rows]))) == rows


@pytest.mark.parametrize(("last", "value"), [("a", "a"), ('12"', '12"'), ('"a,b"', "a,b")])
def test_an_unclosed_quote_in_csv_costs_one_row(read, last, value):
    assert read(CSV + f'3,"red,4\n4,cap,5\n5,{last},6\n') == [
        *ROWS,
        ("4", "cap", "5"),
        ("5", value, "6"),
        "line 4: a quoted cell is not closed where it ends",
    ]


def test_bad_rows_are_named_by_their_line(read):
    content = b'Title\n\nid,text,price\n1,"a\nb",2\n2,b\n3,a,b,\n4,Z\xfcrich,5\n'
    assert read(content) == [
        ("1", "a\nb", "2"),
        "line 6: it has 2 cells, and the header has 3",
        "line 7: it has 4 cells, and the header has 3",
        "line 8: not UTF-8 text",
    ]


@pytest.mark.parametrize("header", ["", "ID\tText\tPrice\n", "Title\nid\ttext\tprice\n"])
def test_column_names_stand_in_for_a_header(read, header):
    assert read(header + "1\tZürich\t2\n2\that\t3\n", column_names=NAMES) == ROWS


def test_a_header_with_other_names_is_not_a_row(read):
    content = CSV.replace("id,text,price", "a,b,c")
    assert read(content, column_names=NAMES) == [*ROWS, "line 1: it looks like a header"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.partition("\n")[2], "no column 'id'; it has .*'Zürich'.* data.column_names"),
        (CSV.replace("price", "prices"), "did you mean 'prices'"),
        ("id,text,price,text\n", "two columns are called 'text'"),
        (CSV.encode("utf-16-le"), "not CSV in UTF-8"),
    ],
)
def test_a_bad_header_is_named(read, content, message):
    with pytest.raises(JobError, match=f"table.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize("content", ["", "\n,,\n", "id,text,price"])
def test_an_empty_table_has_no_rows(read, content):
    assert read(content) == []
