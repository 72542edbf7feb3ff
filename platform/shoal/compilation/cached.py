"""Compiles a single process's program through this machine's compilation cache."""

import pickle
from contextlib import suppress

from jax.experimental import serialize_executable
from jax.stages import Compiled

from shoal.compilation.cache import CompilationCache
from shoal.compilation.program import Program


def load_or_compile(program: Program) -> Compiled:
    """A cache that fails makes this slower, and nothing worse."""
    cache, devices = CompilationCache.of_this_machine(), [*program.mesh.devices.flat]
    if serialized := cache.read(program.cache_key):
        with suppress(Exception):
            executable, in_tree, out_tree = pickle.loads(serialized)
            return serialize_executable.deserialize_and_load(
                executable, in_tree, out_tree, execution_devices=devices
            )
    compiled = program.compile()
    with suppress(Exception):
        cache.write(program.cache_key, pickle.dumps(serialize_executable.serialize(compiled)))
    return compiled
