"""Converts a stage's `epochs` or `tokens` into steps."""

import math
from fractions import Fraction

from shoal.data.corpus import Corpus
from shoal.data.mixture import Mixture, parts_of
from shoal.data.staging import Staging
from shoal.data.types import Source
from shoal.errors import JobError
from shoal.job.data import Data
from shoal.job.limits import MAX_STEPS
from shoal.job.schema import StageConfig
from shoal.trainer import Stage, tokens_per_step


def steps_for_tokens(index: int, config: StageConfig, stage: Stage) -> int:
    assert config.tokens
    per_step = tokens_per_step(config.data, stage)
    return _rounded_up(
        f"stages.{index}.tokens = {config.tokens}", Fraction(config.tokens, per_step)
    )


def steps_for_epochs(
    index: int, config: StageConfig, source: Source | Mixture | None, staging: Staging
) -> int:
    """An epoch of a mixture has as many examples as its sources have together."""
    about, parts = f"stages.{index}.epochs = {config.epochs:g}", parts_of(source) if source else []
    corpora = [corpus for corpus in map(staging.corpus, parts) if corpus is not None]
    if not parts or len(corpora) < len(parts):
        raise JobError(f"{about}: the examples of data.train cannot be counted; give steps instead")
    examples = sum(training_examples(corpus, config.data) for corpus in corpora)
    epochs = Fraction(str(config.epochs))  # in floating point, 0.1 * 30 would round up to 4
    return _rounded_up(about, epochs * examples / config.data.batch_size)


def training_examples(corpus: Corpus, data: Data) -> int:
    count = len(corpus.split(data.eval)[0] if isinstance(data.eval, float) else corpus)
    return min(count, data.limit or count)


def _rounded_up(about: str, steps: Fraction) -> int:
    if steps > MAX_STEPS:
        raise JobError(f"{about} takes more than {MAX_STEPS:,} steps; raise data.batch_size")
    return math.ceil(steps)
