"""Reads a record that holds token ids, with the masks that Hugging Face's trainers use."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shoal.data.ingest.chats import decoded
from shoal.data.ingest.records import BadRecord, TokenRecord, Where

INPUT_IDS = "input_ids"
_IGNORE_INDEX = -100
_LOSS_MASKS = ("loss_mask", "label_mask", "completion_mask", "assistant_masks")
_COMPANIONS = ("attention_mask", "labels", *_LOSS_MASKS)


def is_ids(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return True
    return isinstance(value, list) and (not value or isinstance(value[0], int))


def companions(column: str) -> list[str]:
    """Returns the names of the column's masks: `chosen_input_ids` has `chosen_labels`."""
    prefix = column.removesuffix(INPUT_IDS) if column.endswith(INPUT_IDS) else ""
    return [prefix + name for name in _COMPANIONS]


def parse_ids(
    record: Mapping[str, Any], columns: Sequence[str], where: Where
) -> tuple[TokenRecord, int]:
    """Returns the record and how many pad tokens it lost. Of two columns, the first is a prompt."""
    *prompts, ids = (_integers(name, record[name], "iu") for name in columns)
    prompt_length = sum(map(len, prompts))
    ids = np.concatenate([*prompts, ids])
    attention, labels, *loss_masks = companions(columns[-1])
    real, unscored = _mask(record, attention, len(ids)), np.arange(len(ids)) < prompt_length
    for name in loss_masks:
        if (mask := _mask(record, name, len(ids))) is not None:
            unscored |= ~mask
    # One number or word in `labels` is the text's class, not its targets.
    if isinstance(given := decoded(record.get(labels)), list | np.ndarray):
        targets = _aligned(labels, given, len(ids))
        unscored |= (ignored := targets == _IGNORE_INDEX)
        if np.any((targets != ids) & ~ignored, where=True if real is None else real):
            raise BadRecord(
                f"{labels!r} differs from {columns[-1]!r}; Shoal shifts the targets itself, so "
                f"each label should be the id at its own position, or {_IGNORE_INDEX}"
            )
    length = len(ids)
    if real is not None:
        ids, unscored = ids[real], unscored[real]
    if len(ids) and (lowest := ids.min()) < 0:
        raise BadRecord(f"{columns[-1]!r} holds the token id {lowest}; ids start at 0")
    return TokenRecord(ids, unscored if unscored.any() else None, where), length - len(ids)


def _mask(record: Mapping[str, Any], name: str, length: int) -> np.ndarray | None:
    if (given := record.get(name)) is None:
        return None
    mask = _aligned(name, given, length)
    if np.any(other := (mask != 0) & (mask != 1)):
        raise BadRecord(f"{name!r} holds {mask[other][0]}; a mask holds only 0 and 1")
    return mask == 1


def _aligned(name: str, given: Any, length: int) -> np.ndarray:
    if len(values := _integers(name, given, "iubf")) != length:
        raise BadRecord(f"{name!r} has {len(values)} values for {length} ids; give one for each")
    return values


def _integers(name: str, given: Any, dtype_kinds: str) -> np.ndarray:
    try:
        values = np.asarray(decoded(given))
    except ValueError:  # lists of different lengths
        values = np.asarray(None)
    if values.ndim == 1 and (values.dtype.kind in dtype_kinds or not values.size):
        return values if values.dtype.kind == "f" and values.size else values.astype(np.int64)
    shown = given.tolist() if isinstance(given, np.ndarray) else given
    found = "null" if given is None else reprlib.repr(shown)
    # In CSV, pandas and `datasets` print an array without commas, and shorten a long one.
    remedy = "save lists as Parquet or JSON" if isinstance(given, str) else "fix or remove it"
    raise BadRecord(f"{name!r} is {found}, where a list of integers belongs; {remedy}")
