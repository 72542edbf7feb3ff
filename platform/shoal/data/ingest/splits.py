"""Recognizes a dataset's splits by the names of its files and folders."""

import re

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_SPLITS = dict.fromkeys(["train", "training"], TRAIN) | dict.fromkeys(["test", "testing"], TEST)
_SPLITS |= dict.fromkeys(["validation", "valid", "val", "dev", "eval", "evaluation"], VALIDATION)


def split_of(relative_path: str) -> str | None:
    """Returns the split that a path names, as in `train/0.jsonl` or `fineweb_val_000000.bin`."""
    for folder in relative_path.lower().split("/")[:-1]:
        if (name := folder.removeprefix("split=")) in _SPLITS:
            return _SPLITS[name]
    spaced = re.sub(r"(?=[A-Z][a-z])", " ", relative_path)  # MedQATest.jsonl
    words = reversed(re.findall(r"[^\W\d_]+", spaced.lower()))
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def names_split_alone(relative_path: str) -> bool:
    """Returns whether a split's name stands by itself, as in `wiki.train.raw` or `test/0.txt`."""
    return not _SPLITS.keys().isdisjoint(re.split(r"[./]", relative_path.lower()))


def wanted_splits(is_training: bool, present: set[str | None]) -> set[str | None]:
    """Returns the splits to read, among which `None` stands for the files that name none."""
    held_out = [split for split in (VALIDATION, TEST) if split in present]
    if held_out and TRAIN in present:
        return present - {*held_out} if is_training else {held_out[0]}
    return {VALIDATION} if present == {VALIDATION, TEST} and not is_training else present
