"""Where each stage starts to read each of its sources."""

import math
from collections.abc import Sequence

from shoal.data.mixture import Mixture, drawn, parts_of
from shoal.data.prepare.source import FileSource
from shoal.data.types import Source
from shoal.job.data import Data
from shoal.job.spec import SourceCursor, StageSpec


def cursors_of(source: Source | Mixture, data: Data) -> tuple[SourceCursor, ...]:
    """A source that a mixture names twice has one cursor, with both shares."""
    shares = source.shares if isinstance(source, Mixture) else [1.0]
    cursors: dict[object, SourceCursor] = {}
    for number, (part, share) in enumerate(zip(parts_of(source), shares, strict=True)):
        cursor = SourceCursor(fingerprint=part.fingerprint, share=share, order=number)
        if isinstance(part, FileSource):
            own = {"manifest": part.prepared.manifest, "mtimes": part.token_files.mtimes}
            cursor = cursor.model_copy(update=own)
        key = number if data.tokenization_version == 1 else part.fingerprint
        if first := cursors.get(key):
            cursor = first.model_copy(update={"share": first.share + share})
        cursors[key] = cursor
    return tuple(cursors.values())


def continue_from(spec: StageSpec, earlier: Sequence[StageSpec]) -> StageSpec:
    """Returns `spec` with each source's cursor where the last stage that read it stopped."""
    if spec.data.tokenization_version == 1:
        return _as_in_0_1(spec, earlier[-1]) if earlier else spec
    first_example, stopped = 0, {}
    for before in earlier:
        end, cursors = _end_of(before), before.draws.get("train", ())
        if before.fingerprints.get("train") == spec.fingerprints.get("train"):
            first_example = _converted(end, before, spec)
        for cursor, count in zip(cursors, _drawn(cursors, end), strict=True):
            position = _converted(cursor.start + count, before, spec)
            stopped[cursor.fingerprint] = cursor.order, position
    moved, cursors = [], spec.draws.get("train", ())
    for cursor, count in zip(cursors, _drawn(cursors, first_example), strict=True):
        order, position = stopped.get(cursor.fingerprint, (cursor.order, 0))
        moved.append(cursor.model_copy(update={"order": order, "start": position - count}))
    return _with_cursors(spec, first_example, moved)


def examples_drawn(spec: StageSpec) -> dict[str, int]:
    """Returns, by fingerprint, how many examples a stage takes from each of its sources."""
    cursors = spec.draws.get("train", ())
    counts = zip(_drawn(cursors, spec.first_example), _drawn(cursors, _end_of(spec)), strict=True)
    return {c.fingerprint: end - start for c, (start, end) in zip(cursors, counts, strict=True)}


def _as_in_0_1(spec: StageSpec, before: StageSpec) -> StageSpec:
    """Shoal 0.1 looked only one stage back, and estimated a source's position from its share."""
    end = _end_of(before)
    same = before.fingerprints.get("train") == spec.fingerprints.get("train")
    earlier = {cursor.fingerprint: cursor for cursor in before.draws.get("train", ())}
    cursors = []
    for number, cursor in enumerate(spec.draws.get("train", ())):
        if old := before.draws["train"][number] if same else earlier.get(cursor.fingerprint):
            start = _converted(old.start + (0 if same else end * old.share), before, spec)
            cursor = cursor.model_copy(update={"order": old.order, "start": start})
        cursors.append(cursor)
    return _with_cursors(spec, _converted(end, before, spec) * same, cursors)


def _drawn(cursors: Sequence[SourceCursor], examples: int) -> list[int]:
    return drawn([cursor.share for cursor in cursors], examples)


def _end_of(spec: StageSpec) -> int:
    return spec.example_indices(spec.last_step + 1).start


def _converted(examples: float, before: StageSpec, spec: StageSpec) -> int:
    """Positions are converted through tokens, so a change of `seq_len` keeps them."""
    return math.ceil(examples * before.data.seq_len / spec.data.seq_len)


def _with_cursors(spec: StageSpec, first_example: int, cursors: list[SourceCursor]) -> StageSpec:
    draws = spec.draws | ({"train": tuple(cursors)} if cursors else {})
    return spec.model_copy(update={"first_example": first_example, "draws": draws})
