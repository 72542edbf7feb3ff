"""Reads a compiled program's text, and counts each operation's FLOPs and bytes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_OPERAND = re.compile(r"%([\w.-]+)(?:#(\d+))?")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\](\{[^}]*\})?")
_READS_A_PART = "slice", "dynamic-slice", "gather"
_WRITES_IN_PLACE = "dynamic-update-slice", "scatter"


class Array(NamedTuple):
    itemsize: int
    shape: tuple[int, ...]
    on_host: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.itemsize * self.size


@dataclass(eq=False)
class Instruction:
    opcode: str
    outputs: list[Array]
    operands: list["Instruction"]
    attributes: str
    called: list["Instruction"]  # the body of a fusion, of a loop, or of an asynchronous call
    users: list["Instruction"] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.outputs)

    @property
    def inputs(self) -> list[Array]:
        return [array for operand in self.operands for array in operand.outputs]

    def attribute(self, pattern: str) -> str:
        """Returns the pattern's first group, or an empty string."""
        return found[1] if (found := re.search(pattern, self.attributes)) else ""

    def nested(self) -> Iterator["Instruction"]:
        yield self
        for instruction in self.called:
            yield from instruction.nested()


def entry_computation(text: str) -> list[Instruction]:
    """XLA prints each computation before its callers, and the entry last."""
    computations: dict[str, list[Instruction]] = {}
    by_name: dict[str, Instruction] = {}
    body: list[Instruction] = []
    for line in text.splitlines():
        if found := _COMPUTATION.match(line):
            body = computations[found[1]] = []
        elif found := _INSTRUCTION.match(line):
            name, shape, opcode, arguments, attributes = found.groups()
            operands = [_element(by_name[n], index) for n, index in _OPERAND.findall(arguments)]
            callee = re.search(r"\b(?:calls|body)=%([\w.-]+)", attributes)
            called = computations[callee[1]] if callee else []
            body.append(Instruction(opcode, _arrays(shape), operands, attributes, called))
            by_name[name] = body[-1]
            for operand in operands:
                operand.users.append(body[-1])
    return body


def dot_flops(dot: Instruction) -> int:
    contracted = _numbers(dot.attribute(r"lhs_contracting_dims=\{(.*?)\}"))
    return 2 * dot.outputs[0].size * math.prod(dot.inputs[0].shape[axis] for axis in contracted)


def traffic(operation: Instruction) -> int:
    """Returns the bytes that an operation reads and writes. A fusion's own arrays are free."""
    if not operation.called:
        read = sum(_read_by(operation, operand) for operand in operation.operands)
        return read + _written(operation)
    parameters = [inner for inner in operation.called if inner.opcode == "parameter"]
    return sum(map(_read, parameters)) + _written(operation.called[-1])


def first_group(collective: Instruction) -> list[int]:
    """Returns the devices with which device 0 communicates."""
    if listed := collective.attribute(r"replica_groups=\{\{(.*?)\}"):
        return _numbers(listed)
    mesh = collective.attribute(r"replica_groups=(mesh\[[^]]*\] \{[^}:]*\})")
    if not (sizes := dict(re.findall(r"('\w+')=(\d+)", mesh))):
        raise ValueError(f"cannot read these replica groups: {collective.attributes[:200]}")
    shape, axes = [int(size) for size in sizes.values()], mesh.split("{")[1]
    along = tuple(slice(None) if axis in axes else 0 for axis in sizes)
    return list(np.arange(math.prod(shape)).reshape(shape)[along].ravel())


def _element(operand: Instruction, index: str) -> Instruction:
    """Later releases of XLA print an element of a tuple in place, as `%tuple#index`."""
    if not index:
        return operand
    return Instruction("get-tuple-element", [operand.outputs[int(index)]], [operand], "", [])


def _read(array: Instruction) -> int:
    """A gather reads a row each time that it is named, and anything else at most the whole."""
    reads = [(user.opcode, _read_by(user, array)) for user in array.users]
    gathered = sum(nbytes for opcode, nbytes in reads if opcode == "gather")
    return gathered + min(array.nbytes, sum(n for opcode, n in reads if opcode != "gather"))


def _read_by(user: Instruction, array: Instruction) -> int:
    if user.opcode in ("bitcast", "convert") and user.users and array.opcode == "parameter":
        return _read(user) * array.nbytes // user.nbytes
    if array is user.operands[0] and user.opcode in _READS_A_PART:
        return user.nbytes
    if array is user.operands[0] and user.opcode in _WRITES_IN_PLACE:
        return _written(user) if user.opcode == "scatter" else 0
    return array.nbytes


def _written(result: Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode in _WRITES_IN_PLACE:
        return result.operands[-1 if result.opcode == "scatter" else 1].nbytes
    return result.nbytes


def _arrays(text: str) -> list[Array]:
    return [
        Array(int(re.sub(r"\D", "", dtype) or 8) // 8, tuple(_numbers(shape)), "S(5)" in layout)
        for dtype, shape, layout in _ARRAY.findall(text)
    ]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
