import pickle

import numpy as np
import pytest

import shoal
from support.examples import read, shards_in, specs_of

END = 256


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_how_a_text_was_saved_changes_neither_tokens_nor_fingerprint(folder, encoding):
    (folder / "clean.txt").write_text("é\nb\n")
    (folder / "Windows.TXT").write_text("é\nb\n", encoding, newline="\r\n")
    assert read(folder, [0, 1], train="Windows.TXT") == read(folder, [0, 1], train="clean.txt")
    assert len(shards_in(folder / "run/token-cache")) == 1


def test_the_samples(folder):
    source = read(folder, range(4), train="sample:python-stdlib", seq_len=2000)
    assert b"import " in bytes(token for row in source["inputs"] for token in row if token != END)
    random = read(folder, [5, 6, 5], train="sample:random-tokens", seq_len=2000)["inputs"]
    assert random[0] == random[2] != random[1]
    assert (np.min(random), np.max(random)) == (0, 256)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "there is nothing in it"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "holds NUL bytes"),
        ("a.bin", "Café au lait. ".encode() * 4, "it holds text, not token ids"),
        ("a.bin", pickle.dumps([3, 4, 5]), "but is a pickle"),
        ("a.zip", b"PK", "it is a zip archive.* unpack it"),
        ("a.npy", b"\x93NUMPY\1\0 and no more", "not a readable .npy array"),
        ("a.npy", np.zeros(9), "holds float64"),
        ("a.npy", np.array([3, -100]), "token id -100"),
        ("a.npy", np.zeros((2, 8), int), "rows of 8 tokens.* set data.seq_len to 7"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(folder, name, content, message):
    np.save(name, content) if isinstance(content, np.ndarray) else (folder / name).write_bytes(
        content
    )
    with pytest.raises(shoal.JobError, match=message):
        specs_of(folder, train=name)


def test_bytes_need_257_tokens(folder):
    (folder / "a.txt").write_text("a")
    with pytest.raises(shoal.JobError, match=r"257 tokens, but model\.vocab_size = 256"):
        specs_of(folder, train="a.txt", model={"vocab_size": 256})
