import numpy as np

from shoal.data.packing import pack


def packed(*sequences, seq_len=20, seed=0):
    """Makes a batch whose sequences hold random documents of the given lengths, then padding."""
    segments = np.zeros((len(sequences), seq_len + 1), np.int32)
    for sequence, lengths in zip(segments, sequences, strict=True):
        sequence[: sum(lengths)] = np.repeat(np.arange(len(lengths)) + 1, lengths)
    tokens = np.random.default_rng(seed).integers(257, size=segments.shape, dtype=np.int32)
    return pack(tokens * (segments > 0), segments)
