"""A GPU's shared memory, which limits the tiles of a Triton kernel."""

import re

import jax

_KIB_FOR_A_BLOCK = {r"H(100|200|800)|B[23]00": 227, r"A[18]00\b": 163}
_ON_OTHER_GPUS = 99


def shared_memory_kib() -> int:
    """Returns what one block may use, on the GPU that is being compiled for."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    kind = device.device_kind if device else ""
    known = (size for pattern, size in _KIB_FOR_A_BLOCK.items() if re.search(pattern, kind))
    return next(known, _ON_OTHER_GPUS)
