"""Finds the padding in rows of token ids."""

from collections.abc import Collection

import numpy as np


def without_padding(ids: np.ndarray, pad_token: int | None, end_tokens: Collection[int]) -> slice:
    """Returns the part between the padding at either end.

    Many tokenizers pad with their end token. Then the first at the end closes the text, and a
    single one at the start opens it.
    """
    if pad_token is None or pad_token not in (ids[0], ids[-1]):
        return slice(0, len(ids))
    if not len(real := np.flatnonzero(ids != pad_token)):
        return slice(0, 0)
    start, stop = int(real[0]), int(real[-1]) + 1
    if pad_token in end_tokens:
        start, stop = 0 if start == 1 else start, min(stop + 1, len(ids))
    return slice(start, stop)
