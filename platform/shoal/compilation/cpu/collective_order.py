"""A compiler pass that makes every CPU device run its collectives in one order.

XLA's CPU runtime does not make a collective wait for those inside a loop, least of all in a program
that was loaded from a file. Gloo pairs messages by their order alone, so devices then abort, or
silently swap arrays of equal size. The runtime does wait for buffers, so the pass hands a flag to
each loop that communicates, and from it to the next collective.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from shoal.compilation.cpu.hlo_internals import Shape
from shoal.compilation.hlo_text import COMPUTATION

_COLLECTIVE = re.compile(r"all-.*|reduce-scatter|collective-.*")
_CONTROL_FLOW = ("while", "conditional", "call")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.+?) ([\w-]+)\((%[^,)]+)?")


class _Value(NamedTuple):
    name: str
    shape: Shape


def order_collectives(module: str) -> str:
    return COMPUTATION.sub(_Ordering().of_computation, module)


class _Ordering:
    """Takes a module's computations as they are printed: each after those that it calls."""

    def __init__(self) -> None:
        self._communicating: set[str] = set()
        self._names = (f"%ordering.{number}" for number in itertools.count())
        self._kernels: list[str] = []

    def of_computation(self, computation: re.Match[str]) -> str:
        name, body = computation.groups()
        parsed = [found for line in body.splitlines() if (found := _INSTRUCTION.match(line))]
        collectives = [found for found in parsed if self._communicates(found)]
        if collectives:
            self._communicating.add(name)
        shapes = {found[1]: found[2] for found in parsed}
        lines = {found[1]: [found.string] for found in parsed}

        def value(name: str) -> _Value:
            return _Value(name, Shape(shapes[name]))

        self._kernels = []
        for earlier, later in itertools.pairwise(collectives):
            if earlier[3] in _CONTROL_FLOW or later[3] in _CONTROL_FLOW:
                after, before = lines[earlier[1]], list[str]()
                done = self._flag(after, self._leaves(after, value(earlier[1])))
                held = self._held_back(before, value(later[4]), done)
                line = later.string[: later.start(4)] + held.name + later.string[later.end(4) :]
                lines[later[1]] = [*before, line]
        if not self._kernels:
            return computation[0]
        ordered = "".join(f"{line}\n" for group in lines.values() for line in group)
        return "".join(self._kernels) + computation[0].replace(body, ordered)

    def _communicates(self, instruction: re.Match[str]) -> bool:
        if instruction[3] in _CONTROL_FLOW:
            return not self._communicating.isdisjoint(re.findall(r"%[\w.-]+", instruction.string))
        return bool(_COLLECTIVE.fullmatch(instruction[3]))

    def _flag(self, lines: list[str], arrays: Sequence[_Value]) -> _Value:
        """Its value means nothing, but it is made from the first entry of each array."""
        body = ["%any0 = pred[] constant(false)"]
        for n, array in enumerate(arrays):
            kind, rank = str(array.shape).partition("[")[0], len(array.shape.dimensions())
            corner = ",".join(["[0:1]"] * rank)
            body += [
                f"%cut{n} = {kind}{[1] * rank} slice(%p{n}), slice={{{corner}}}",
                f"%first{n} = {kind}[] reshape(%cut{n})",
                f"%set{n} = pred[] convert(%first{n})",
                f"%any{n + 1} = pred[] or(%any{n}, %set{n})",
            ]
        return self._kernel(lines, arrays, Shape("pred[]"), body)

    def _held_back(self, lines: list[str], value: _Value, flag: _Value) -> _Value:
        """An equal value, of which one part waits for the flag: a loop's counter, as a rule."""
        if not value.shape.is_tuple():
            flags = f"pred{list(value.shape.dimensions())} broadcast(%p1), dimensions={{}}"
            body = [f"%flags = {flags}", f"%same = {value.shape} select(%flags, %p0, %p0)"]
            return self._kernel(lines, [value, flag], value.shape, body)
        parts = self._parts(lines, value)
        scalars = (n for n, part in enumerate(parts) if str(part.shape).endswith("[]"))
        held = next(scalars, 0)
        parts[held] = self._held_back(lines, parts[held], flag)
        return self._add(lines, value.shape, f"tuple({', '.join(part.name for part in parts)})")

    def _leaves(self, lines: list[str], value: _Value) -> list[_Value]:
        if not value.shape.is_tuple():
            return [value] if value.shape.is_array() and all(value.shape.dimensions()) else []
        return [leaf for part in self._parts(lines, value) for leaf in self._leaves(lines, part)]

    def _parts(self, lines: list[str], value: _Value) -> list[_Value]:
        return [
            self._add(lines, shape, f"get-tuple-element({value.name}), index={index}")
            for index, shape in enumerate(value.shape.tuple_shapes())
        ]

    def _kernel(
        self, lines: list[str], operands: Sequence[_Value], shape: Shape, body: list[str]
    ) -> _Value:
        """A fusion, which no later pass looks into. The body's last line is its result."""
        name, listed = next(self._names), ", ".join(operand.name for operand in operands)
        inputs = [f"%p{n} = {operand.shape} parameter({n})" for n, operand in enumerate(operands)]
        self._kernels.append("\n".join([f"{name} {{", *inputs, *body, "}\n"]))
        return self._add(lines, shape, f"fusion({listed}), kind=kLoop, calls={name}")

    def _add(self, lines: list[str], shape: Shape, operation: str) -> _Value:
        lines.append(f"  {(name := next(self._names))} = {shape} {operation}")
        return _Value(name, shape)
