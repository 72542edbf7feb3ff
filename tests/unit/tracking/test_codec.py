import json
import math

import pytest

from shoal.storage import json_files
from shoal.tracking import codec, events
from shoal.tracking.journal import read_journal
from support.jobs import ROOT

decode = codec.Decoder(events.Event)


@pytest.mark.parametrize(
    "event",
    [
        events.Stepped(1, "s", {"a": math.nan, "b": -math.inf, "devices": 2, "lr": 1.0}),
        events.Tabulated(1, "moe/load", [[1, 2.0, math.inf]]),
        events.Incident(1, "failure", "cause", 3, 0, 0, {"wait": 0, "start": 1.5}),
        events.Stepped(1, "not UTF-8: \udce9", {"\udce9": 2**70}),
    ],
    ids=lambda event: type(event).__name__,
)
def test_decoding_changes_no_value_and_no_type(event):
    text = json.dumps(codec.to_json(event))
    assert json.dumps(codec.to_json(decode(json.loads(text)))) == text


def test_a_released_journal_is_encoded_as_it_was_stored():
    files = sorted(ROOT.glob("tests/stored/format-1/run/journal/*"))
    records = [record for file in files for _, _, record in json_files.read(file)]
    assert records
    for record in records:
        again = codec.to_json(decode(record))
        assert json.dumps({key: again[key] for key in record}) == json.dumps(record)


def test_what_only_a_newer_shoal_knows_is_skipped(tmp_path):
    records = [
        {"kind": "Notice", "text": "first", "severity": 3},
        {"kind": "Snapshotted", "step": 1},
        {"kind": "StateChanged", "state": "hibernating"},
        {"kind": "Notice", "text": "last"},
    ]
    rows = [[number, 0.0, record] for number, record in enumerate(records, 1)]
    json_files.write(tmp_path / "1-4.json", rows)
    found = [(entry.number, entry.event) for entry in read_journal(tmp_path)]
    assert found == [(1, events.Notice("first")), (4, events.Notice("last"))]


def test_a_malformed_record_is_an_error():
    with pytest.raises(ValueError, match="step"):
        decode({"kind": "Committed", "kept": []})
