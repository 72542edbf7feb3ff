"""A program's cache key changes with whatever changes its executable, and with nothing else."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from shoal.compilation import program as program_module
from shoal.compilation.program import Program


def program(function=lambda a, b: a + 1, devices=slice(2), shape=(4,), **changes):
    mesh = jax.sharding.Mesh(jax.devices()[devices], "x")
    array = jax.ShapeDtypeStruct(shape, np.float32, sharding=jax.NamedSharding(mesh, jax.P("x")))
    base = Program("step", "stage 0", function, (array, array), array.sharding, (), mesh, {})
    return replace(base, **changes)


def with_table(entry, kind):
    """It closes over an array, which newer releases of JAX leave out of the HLO."""
    table = np.arange(100_000, dtype=np.uint32)
    table[54_321] = entry
    if kind == "keys":
        keys = jax.random.wrap_key_data(table.reshape(-1, 2))
        return program(lambda a, b: a + jax.vmap(jax.random.uniform)(keys).sum())
    table = jax.numpy.asarray(table) if kind == "jax" else table
    return program(lambda a, b: a + jax.numpy.asarray(table)[a.astype(int)])


def test_the_same_program_from_other_source_lines_has_the_same_key():
    assert program(lambda a, b: a + 1, variant="stage 3").cache_key == program().cache_key


@pytest.mark.parametrize(
    "changes",
    [
        {"function": lambda a, b: a + 1.0000001},
        {"function": lambda a, b: b + 1},  # the same HLO, with the other argument pruned
        {"function": lambda a, b: [a + 1]},
        {"shape": (8,)},
        {"devices": slice(2, 4)},
        {"donated": (0,)},
        {"options": {"xla_backend_optimization_level": 1}},
    ],
)
def test_another_program_has_another_key(changes):
    assert program(**changes).cache_key != program().cache_key


@pytest.mark.parametrize("kind", ["numpy", "jax", "keys"])
def test_one_entry_of_a_large_constant_changes_the_key(kind):
    one, same, other = (with_table(entry, kind).cache_key for entry in (1, 1, 2))
    assert one == same != other


def test_the_compilers_flags_change_the_key(monkeypatch):
    before = program().cache_key
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert program().cache_key != before


@pytest.mark.parametrize("part", ["_processor", "_versions"])
def test_another_processor_or_library_changes_the_key(monkeypatch, part):
    before = program().cache_key
    assert jax.__version__ in program_module._versions()
    monkeypatch.setattr(program_module, part, lambda: "another")
    assert program().cache_key != before
