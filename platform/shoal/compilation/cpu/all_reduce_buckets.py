"""A compiler pass that turns an all-reduce of many small CPU arrays into one of a flat bucket.

XLA combines a step's gradients into one all-reduce, but Gloo then reduces them one after another.
For a small model, those round trips take as long as the step's arithmetic.
"""

import itertools
import math
import re
from collections.abc import Iterator

from shoal.compilation.hlo_text import COMPUTATION

_MAX_ELEMENTS = 1 << 22  # beyond this, the two copies cost more than the round trips
_COMBINED = re.compile(
    r"(?m)^\s*(?P<result>(?:ROOT )?%\S+) = \((?P<shapes>[^()]+)\) "
    r"all-reduce\((?P<operands>[^()]+)\)(?P<attributes>.*)$"
)
_ARRAY = re.compile(r"(?P<dtype>[a-z]\w*)\[(?P<dimensions>[\d,]*)\](?:\{[\d,]*\})?")


def bucket_all_reduces(module: str) -> str:
    names = (f"%bucket.{number}" for number in itertools.count())

    def in_computation(computation: re.Match[str]) -> str:
        kernels: list[str] = []
        rewritten = _COMBINED.sub(lambda found: _bucketed(found, names, kernels), computation[0])
        return "".join(kernels) + rewritten

    return COMPUTATION.sub(in_computation, module)


def _bucketed(all_reduce: re.Match[str], names: Iterator[str], kernels: list[str]) -> str:
    """Returns the instructions that replace it, and adds the fusions that they call."""
    arrays = list(_ARRAY.finditer(all_reduce["shapes"]))
    sizes = [math.prod(map(int, re.findall(r"\d+", array["dimensions"]))) for array in arrays]
    if len({array["dtype"] for array in arrays}) > 1 or 0 in sizes or sum(sizes) > _MAX_ELEMENTS:
        return all_reduce[0]
    lines = []

    def flat(size: int) -> str:
        return f"{arrays[0]['dtype']}[{size}]{{0}}"

    def emit(shape: str, operation: str) -> str:
        lines.append(f"  {(name := next(names))} = {shape} {operation}")
        return name

    def fused(shape: str, operation: str, inputs: dict[str, int]) -> str:
        """The CPU backend runs such operations only inside fusions."""
        body = [f"  %p{n} = {flat(size)} parameter({n})" for n, size in enumerate(inputs.values())]
        kernel = [f"{(name := next(names))} {{", *body, f"  ROOT %result = {shape} {operation}"]
        kernels.append("\n".join([*kernel, "}\n\n"]))
        return emit(shape, f"fusion({', '.join(inputs)}), kind=kLoop, calls={name}")

    # An operand has the layout of its result, so bitcasts restore whatever order its elements have.
    operands, total = re.findall(r"%[\w.-]+", all_reduce["operands"]), sum(sizes)
    pieces = {emit(flat(n), f"bitcast({x})"): n for x, n in zip(operands, sizes, strict=True)}
    parameters = ", ".join(f"%p{n}" for n in range(len(pieces)))
    bucket = fused(flat(total), f"concatenate({parameters}), dimensions={{0}}", pieces)
    reduced, results = emit(flat(total), f"all-reduce({bucket}){all_reduce['attributes']}"), []
    for array, size, end in zip(arrays, sizes, itertools.accumulate(sizes), strict=True):
        piece = fused(flat(size), f"slice(%p0), slice={{[{end - size}:{end}]}}", {reduced: total})
        results.append(emit(array[0], f"bitcast({piece})"))
    result = f"  {all_reduce['result']} = ({all_reduce['shapes']}) tuple({', '.join(results)})"
    return "\n".join([*lines, result])
