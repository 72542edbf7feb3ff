"""Recognizes a dataset's splits by the names of its files and folders."""

import re

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_SPLITS = dict.fromkeys(["train", "training"], TRAIN) | dict.fromkeys(["test", "testing"], TEST)
_SPLITS |= dict.fromkeys(["validation", "valid", "val", "dev", "eval", "evaluation"], VALIDATION)


def split_of(relative_path: str) -> str | None:
    """Returns the split that a path names, as in `train/0.jsonl` or `fineweb_val_000000.bin`."""
    path = relative_path.lower()
    for folder in path.split("/")[:-1]:
        if (name := folder.removeprefix("split=")) in _SPLITS:
            return _SPLITS[name]
    words = reversed(re.findall(r"[^\W\d_]+", path))
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def wanted_splits(is_training: bool, present: set[str | None]) -> set[str | None]:
    """Returns the splits to read, among which `None` stands for the files that name none."""
    held_out = [split for split in (VALIDATION, TEST) if split in present]
    if TRAIN not in present or not held_out:
        return present
    return present - {*held_out} if is_training else {held_out[0]}
