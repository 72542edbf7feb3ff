import json

import numpy as np
import pytest
import tokenizers

import shoal
from support.examples import read

END = 256


def test_documents_are_packed_with_their_boundaries(folder):
    (folder / "1.txt").write_text("ab")
    (folder / "2.txt").write_text("")
    (folder / "3.txt").write_text("cde")
    a, b, c, d, e = b"abcde"
    assert read(folder, [0, 1], train="*.txt") == {
        "inputs": [[a, b, END, c], [d, e, END, 0]],
        "targets": [[b, END, c, d], [e, END, 0, 0]],
        "segment_ids": [[1, 1, 1, 2], [1, 1, 1, 0]],
        "positions": [[0, 1, 2, 0], [0, 1, 2, 0]],
        "loss_mask": [[True, True, False, True], [True, True, False, False]],
    }


def test_a_token_file_packs_like_the_text_that_it_came_from(folder):
    (folder / "texts[1]").mkdir()
    (folder / "texts[1]/1.txt").write_text("ab")
    (folder / "texts[1]/2.txt").write_text("cdé")
    np.save(folder / "ids.npy", np.array([*b"ab", END, *"cdé".encode(), END], np.uint16))
    wanted = read(folder, [0, 1], train="ids.npy")
    assert read(folder, [0, 1], train="texts[1]") == wanted
    assert read(folder, [0, 1], train="texts[1]/*.txt") == wanted


@pytest.mark.parametrize(
    ("model", "data", "segments"),
    [
        ({}, {}, [1, 1, 1, 1]),
        ({}, {"end_token": 7}, [1, 1, 2, 2]),
        ({"eos_token_id": 999}, {}, [1, 1, 1, 2]),
    ],
)
def test_256_ends_no_document_among_another_tokenizers_ids(folder, model, data, segments):
    np.save(folder / "ids.npy", np.array([END, 7, 999, 5, 6]))
    got = read(folder, [0], train="ids.npy", model={"vocab_size": 1000} | model, **data)
    assert got["segment_ids"] == [segments]


def test_a_hugging_face_tokenizer_ends_documents_with_its_own_token(folder):
    vocabulary = {"to": 0, "be": 1, "<stop>": 2}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "to"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(1)
    tokenizer.save("tokenizer.json")
    (folder / "a.txt").write_text("be to be")
    data = {"train": "a.txt", "tokenizer": "tokenizer.json"}
    with pytest.raises(shoal.JobError, match=r"set data\.end_token"):
        read(folder, [0], **data)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    assert read(folder, [0], **data)["inputs"] == [[1, 0, 1, 2]]
