"""Chooses the next token from its logits: greedily, or by temperature and top-p sampling."""

import math
import warnings
from numbers import Integral

import numpy as np

from shoal.errors import JobError, RunFailed


class Sampler:
    """It is greedy unless it is given a temperature above 0, or else a `top_p` or a seed."""

    def __init__(self, temperature: float | None, top_p: float | None, seed: int | None) -> None:
        if temperature is not None and not 0 <= temperature < math.inf:
            raise JobError(f"temperature = {temperature}: should be 0 for greedy, or above")
        if top_p is not None and not 0 < top_p <= 1:
            raise JobError(f"top_p = {top_p}: should be above 0 and at most 1, such as 0.9")
        if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
            raise JobError(f"seed = {seed}: should be a whole number, 0 or above")
        asks_to_sample = top_p is not None or seed is not None
        if temperature == 0 and asks_to_sample:
            warnings.warn("temperature 0 is greedy, so top_p and seed have no effect", stacklevel=2)
        self._temperature = float(asks_to_sample) if temperature is None else temperature
        self._top_p, self._random = top_p or 1, np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not np.isfinite(logits[best]):
            raise RunFailed("the model's logits are not finite; try model.dtype=float32")
        if not self._temperature:
            return best
        with np.errstate(over="ignore"):
            probs = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            descending = np.sort(probs)[::-1]
            last = np.searchsorted(descending.cumsum(), self._top_p * probs.sum())
            probs[probs < descending[min(last, len(probs) - 1)]] = 0
        return int(self._random.choice(len(probs), p=probs / probs.sum()))
