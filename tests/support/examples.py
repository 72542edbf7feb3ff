"""The examples that a job's data gives."""

import struct

import numpy as np

from shoal.data.examples import TokenExamples, open_corpus
from shoal.driver.preflight import check_job
from support.jobs import moe_job


def specs_of(folder, stages=({},), seed=0, model=None, **data):
    stages = [{"name": str(n), "steps": 3} | stage for n, stage in enumerate(stages)]
    data = {"seq_len": 4, "shuffle": False} | data
    checked = check_job(moe_job(folder, data=data, stages=stages, seed=seed, model=model or {}))
    checked.prepare_data()
    return checked.specs


def read(folder, indices, split="train", **data):
    batch = TokenExamples(specs_of(folder, **data)[0], split)(np.array(indices))
    return {name: values.tolist() for name, values in batch.items()}


def tokens_of(spec):
    """Every token of the stage's first source."""
    return open_corpus(spec, 1 << 30, 1 << 30, spec.draws["train"][0]).example(0).tokens.tolist()


def documents_of(examples):
    """The documents in the examples of a preview, each as its tokens."""
    found = []
    for example in examples:
        ids = np.array([*example["inputs"], example["targets"][-1]])
        segments = example["segment_ids"]
        segments = np.array([*segments, segments[-1] * example["loss_mask"][-1]])
        found += [ids[segments == number].tolist() for number in range(1, segments.max() + 1)]
    return found


def shards_in(cache):
    """The finished shards of a token cache, and what would change if one were made again."""
    return {file.name: file.stat().st_ino for file in cache.glob("v1/shards/*.tokens")}


def write_megatron(prefix, documents, dtype="<u2"):
    """Megatron-LM's layout, from `indexed_dataset.py`. A document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([*map(len, sequences)], "<i4")
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as index:  # noqa: PTH123
        code = {"<u2": 8, "<i4": 4}[dtype]
        index.write(
            b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents) + 1)
        )
        index.write(lengths.tobytes())
        index.write(((lengths.cumsum() - lengths) * np.dtype(dtype).itemsize).tobytes())
        index.write(np.cumsum([0, *map(len, documents)]).tobytes())
