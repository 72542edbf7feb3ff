"""Finds a checkpoint's safetensors files, and reads what can be known without downloading them."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from safetensors import SafetensorError

from shoal.checkpoint import safetensors
from shoal.checkpoint.safetensors import INDEX, SINGLE, Tensor
from shoal.errors import JobError, MissingInput, ShoalError
from shoal.pretrained.location import Location
from shoal.storage.paths import File, read_range
from shoal.storage.text_io import read_json
from shoal.storage.transfers import THREADS

_END_BYTES = 1 << 20
_RESAVE = "load it with transformers and call save_pretrained, which writes safetensors"
_OTHER_LAYOUTS = {
    "adapter_config.json": "a PEFT adapter; name its base model, or merge the two with PEFT's "
    "merge_and_unload and name the result",
    "pytorch_model*.bin": f"PyTorch's pickle format; {_RESAVE}",
    "*.gguf": "llama.cpp's format; name the model that it was converted from",
    "consolidated*": "its publisher's own format; name the release for transformers",
}


def names_in(location: Location, about: str) -> list[str]:
    found = location.matching([INDEX, SINGLE])
    if INDEX not in found:
        if not found:
            raise unreadable_layout(location, about, f"{SINGLE} or {INDEX}")
        return [SINGLE]
    weight_map = read_json(location.fetch([INDEX]) / INDEX).get("weight_map")
    if not (isinstance(weight_map, dict) and all(map(_is_inside, weight_map.values()))):
        raise JobError(f"{about}: {INDEX} has no weight_map of file names within its folder")
    return sorted(set(weight_map.values()))


def unreadable_layout(location: Location, about: str, missing: str) -> JobError:
    """Returns the error for a file that is not there, with the remedy for what is there instead."""
    for pattern, remedy in _OTHER_LAYOUTS.items():
        if others := location.matching([pattern]):
            return JobError(f"{about}: no {missing} there, and {others[0]} is of {remedy}")
    return JobError(f"{about}: no {missing} there; {location.remedy}")


def tensors_in(files: Sequence[File], about: str) -> dict[str, Tensor]:
    def opened(file: File) -> dict[str, Tensor]:
        try:
            return safetensors.tensors_in(file)
        except ShoalError:
            raise
        except (OSError, ValueError, SafetensorError) as error:
            raise (MissingInput if isinstance(error, OSError) else JobError)(
                f"{about}: cannot read {file.name} ({error}); fetch the checkpoint again"
            ) from None

    with ThreadPoolExecutor(THREADS) as pool:
        return {name: t for tensors in pool.map(opened, files) for name, t in tensors.items()}


def fingerprint(files: Sequence[File]) -> str:
    """Hashes each file's two ends only, since a checkpoint may be a terabyte."""

    def ends(file: File) -> bytes:
        size = file.stat().st_size
        length = min(size, _END_BYTES)
        return read_range(file, 0, length) + read_range(file, size - length, size)

    digest = hashlib.sha256()
    with ThreadPoolExecutor(THREADS) as pool:
        for content in pool.map(ends, files):
            digest.update(content)
    return digest.hexdigest()[:20]


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not {"/", ".."} & {*PurePosixPath(name).parts}
