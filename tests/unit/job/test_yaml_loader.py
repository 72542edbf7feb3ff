import pytest

import shoal
from shoal.job.yaml_loader import read_mapping


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "job.yaml").write_text(text)
        return read_mapping(tmp_path / "job.yaml")

    return load


@pytest.mark.parametrize("text", ["yes", "off", "2024-01-02", "0x10", "0o7", "12:30", ".inf", "="])
def test_only_decimal_numbers_and_three_constants_are_typed(load, text):
    assert load(f"key: {text}") == {"key": text}


def test_keys_are_text_and_merges_work(load):
    assert load("1: &a {true: 1_000}\nnull: {<<: *a, b: 010}") == {
        "1": {"true": 1000},
        "null": {"true": 1000, "b": 10},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 40 + "]" * 40, "at most 32 levels"),
        (
            "k0: &k0 1\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(20)),
            "at most 100,000 values",
        ),
        ("#" * 500_001, "at most 500,000 characters"),
    ],
    ids=["depth", "aliases", "size"],
)
def test_a_file_past_a_limit_is_refused(load, text, message):
    with pytest.raises(shoal.JobError, match=message):
        load(text)
