import numpy as np

from shoal.data.packing import pack


def packed(*rows, seq_len=20, seed=0):
    """A batch whose rows hold random documents of the given lengths, then padding."""
    segments = np.zeros((len(rows), seq_len + 1), np.int32)
    for row, lengths in zip(segments, rows, strict=True):
        row[: sum(lengths)] = np.repeat(np.arange(len(lengths)) + 1, lengths)
    tokens = np.random.default_rng(seed).integers(257, size=segments.shape, dtype=np.int32)
    return pack(tokens * (segments > 0), segments)
