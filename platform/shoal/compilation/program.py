"""One function to compile ahead of time, and the key under which its executable is cached."""

import gc
import hashlib
import os
import platform
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from shoal import user_code
from shoal.compilation.abstract_stage import shardings
from shoal.compilation.jax_internals import hoisted_constants
from shoal.errors import RunFailed, ShoalError

_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_BAD_OPTION = re.compile(r"(No such compile option|While setting option).*")
# A trainer need not be thread-safe, and clearing JAX's caches in mid-trace would change a key.
_TRACING = threading.Lock()


@dataclass(eq=False)
class Program:
    name: str
    variant: str  # tells the programs of one name apart within a launch, without tracing them
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # abstract arrays
    outputs: Any  # abstract arrays, or their shardings
    donated: tuple[int, ...]
    mesh: Mesh
    options: dict[str, Any]

    @cached_property
    def lowered(self) -> Lowered:
        jitted = jax.jit(
            self.function, out_shardings=shardings(self.outputs), donate_argnums=self.donated
        )
        with _TRACING, _without_gc(), jax.set_mesh(self.mesh):
            try:
                return jitted.lower(*self.arguments)
            except (OSError, ShoalError):
                raise
            except Exception as error:  # tracing sees only shapes, so a retry would fail too
                plain = f"{type(error).__name__} in {self.name}: {error}"
                raise RunFailed(user_code.describe(error) or plain) from error

    def compile(self) -> Compiled:
        lowered = self.lowered
        try:
            with jax.set_mesh(self.mesh):
                return lowered.compile(self.options)
        except jax.errors.JaxRuntimeError as error:
            if found := _BAD_OPTION.search(str(error)):  # a retry would fail too
                raise RunFailed(f"cluster.compiler_options: XLA says {found[0]}") from error
            raise

    @cached_property
    def cache_key(self) -> str:
        """A hash of everything that decides the executable. It costs a trace, but no compilation.

        Source files are no part of it, so an edit that leaves the program as it is still hits.
        """
        lowered = self.lowered
        module: Any = lowered.compiler_ir()
        main: Any = ir.SymbolTable(module.operation)["main"]
        # JAX prunes unused arguments, and only the names of the others tell which are left.
        used = [str(argument.location) for argument in main.arguments]
        signature = lowered.in_tree, lowered.args_info, lowered.out_tree, lowered.out_info, used
        code = lowered.as_text(), [_digest(constant) for constant in hoisted_constants(lowered)]
        parts = code, signature, sorted(self.options.items()), self.target
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @cached_property
    def target(self) -> str:
        """The devices that the program runs on, and the compiler that builds it for them."""
        devices = [
            (d.id, d.process_index, d.device_kind, getattr(d, "coords", None))
            for d in self.mesh.devices.flat
        ]
        backend = self.mesh.devices.flat[0].client
        compiler = backend.platform_version, [os.environ.get(v) for v in _COMPILER_VARIABLES]
        return repr((self.mesh.shape_tuple, devices, compiler, _processor(), _versions()))


def clear_trace_caches() -> None:
    """Frees JAX's caches, which would hold every stage's traces and executables for good."""
    with _TRACING:
        jax.clear_caches()


def _digest(array: Any) -> str:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return secrets.token_hex()  # this host cannot read all of it, so it never hits
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()


@contextmanager
def _without_gc() -> Iterator[None]:
    """Tracing makes many objects that all stay alive, so collecting would only slow it down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _processor() -> str:
    """A CPU executable uses the instruction sets of the processor that compiled it."""
    details = Path("/proc/cpuinfo")
    flags = details.exists() and re.search(r"(?m)^(flags|Features).*", details.read_text())
    return flags[0] if flags else platform.processor()


@cache
def _versions() -> tuple[str, ...]:
    # Shoal's own compiler passes run after lowering, so the lowered program does not show them.
    passes = sorted(Path(__file__).with_name("cpu").glob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in passes)).hexdigest()
    return sys.version, *map(metadata.version, ("jax", "jaxlib")), digest
