"""Where the memory went: by phase, by live array and by compiled operation."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.stages import Compiled

from shoal.compilation.hlo_text import COMPUTATION
from shoal.parallel.memory_spaces import shard_bytes
from shoal_dashboards.units import format_bytes

_SHOWN = 8
_OPERATION = re.compile(
    r" = (([a-z]+)(\d*)\w*\[([\d,]*)\])(\S*) ([\w-]+)\(.*?(?:op_name=\"(.*?)\"|$)"
)
_NO_BUFFER = ("parameter", "get-tuple-element", "bitcast", "constant")


def breakdown(
    phases: Mapping[str, Mapping[str, int]], state: Mapping[str, Any], step: Compiled | None
) -> str:
    lines = ["Memory after each phase:"] * bool(phases)
    for phase, sample in phases.items():
        figures = (
            f"{format_bytes(size)} {name.replace('_', ' ')}" for name, size in sample.items()
        )
        lines.append(f"  {phase:<8}{', '.join(figures)}")
    lines += _largest("Largest arrays on a device:", _arrays(state))
    if step and (program := step.as_text()):
        lines += _largest("Largest results inside the compiled step:", _temporaries(program))
    return "\n".join(lines)


def _largest(title: str, sizes: Iterable[tuple[str, int]]) -> list[str]:
    found = Counter(dict(sizes)).most_common(_SHOWN)
    return [title] * bool(found) + [f"  {format_bytes(size):>10}  {name}" for name, size in found]


def _arrays(state: Mapping[str, Any]) -> Iterable[tuple[str, int]]:
    """The state by name, even if a failed step has consumed it, and whatever else is alive."""
    named = jax.tree.leaves_with_path(state)
    for path, array in named:
        yield jax.tree_util.keystr(path, simple=True, separator="/"), shard_bytes(array, False)
    known = {(a.sharding.shard_shape(a.shape), a.dtype) for _, a in named}
    for array in jax.live_arrays():
        if (array.sharding.shard_shape(array.shape), array.dtype) not in known:
            yield f"unnamed {array.dtype}{list(array.shape)}", shard_bytes(array, False)


def _temporaries(program: str) -> Iterable[tuple[str, int]]:
    fused = set(re.findall(r" fusion\(.*?calls=(%[\w.-]+)", program))
    for name, body in COMPUTATION.findall(program):
        for found in map(_OPERATION.search, () if name in fused else body.splitlines()):
            if not found:
                continue
            shape, _, bits, lengths, layout, kind, source = found.groups()
            if kind not in _NO_BUFFER and "S(5)" not in layout:  # which is the host
                size = math.prod(map(int, filter(None, lengths.split(",")))) * int(bits or 8) // 8
                yield f"{shape} {_shortened(source or kind)}", size


def _shortened(source: str) -> str:
    """JAX names an operation by all the scopes around it, most of which are plumbing."""
    plumbing = r"jit\(.*|jvp\(\)|while|body|closed_call|shard_map|checkpoint|rematted_computation"
    scopes = [s for s in source.split("/") if not re.fullmatch(plumbing, s)] or [source]
    return "/".join(scopes).replace("transpose(jvp())", "backward")[-80:]
