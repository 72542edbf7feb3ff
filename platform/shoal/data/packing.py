"""Turns windows of packed tokens into a language model's batch."""

import numpy as np

from shoal.data.types import Batch


def pack(tokens: np.ndarray, segments: np.ndarray) -> Batch:
    """Takes windows of `seq_len + 1` tokens. `segments` numbers the documents; 0 is padding."""
    here, following = segments[:, :-1], segments[:, 1:]
    offsets = np.arange(here.shape[1], dtype=np.int32)
    starts = np.where(np.diff(here, prepend=-1) != 0, offsets, 0)
    return {
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "segment_ids": here,
        "positions": offsets - np.maximum.accumulate(starts, axis=1),
        "loss_mask": (here > 0) & (here == following),
    }
