"""Compiled programs, kept so that the workers which follow a fault need not compile again.

The files are pickles, so a launch loads only its own: their names hold its random token.
"""

import hashlib
import pickle
import platform
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from shoal.storage.paths import AnyPath
from shoal.worker.distributed import Peers


class Executables:
    def __init__(self, folder: AnyPath, launch_token: str, peers: Peers) -> None:
        self._folder, self._peers = folder, peers
        self._origin = (launch_token, jax.__version__, jax.devices()[0].device_kind, _processor())

    def get(self, name: str, mesh: jax.sharding.Mesh, build: Callable[[], Compiled]) -> Compiled:
        """Every rank runs a loaded program, or every rank its own: a mixture deadlocks."""
        key = repr((name, mesh.axis_names, mesh.device_ids.tolist(), self._origin))
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()[:32]
        if loaded := self._load_everywhere(path, mesh):
            return loaded
        if jax.default_backend() == "cpu" and jax.process_count() > 1:
            # CPU hosts often share their cores, and then one compiling for all is faster.
            if jax.process_index() == 0:
                _write(path, build())
            self._peers.exchange("written")
            return self._load_everywhere(path, mesh) or build()
        compiled = build()
        if jax.process_index() == 0:
            _write(path, compiled)
        return compiled

    def _load_everywhere(self, path: AnyPath, mesh: jax.sharding.Mesh) -> Compiled | None:
        loaded = None
        if content := _read(path):
            serialized, inputs, outputs = pickle.loads(content)
            try:
                loaded = serialize_executable.deserialize_and_load(
                    serialized, inputs, outputs, None, list(mesh.devices.flat)
                )
            except Exception as error:  # made for other devices: compiling still works
                print(f"A kept program does not load: {error!r}")
        return loaded if all(self._peers.exchange(loaded is not None)) else None


def _read(path: AnyPath) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[4:] if stored[:4] == zlib.crc32(stored[4:]).to_bytes(4) else None


def _write(path: AnyPath, compiled: Compiled) -> None:
    try:
        content = pickle.dumps(serialize_executable.serialize(compiled))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.crc32(content).to_bytes(4) + content)
    except Exception as error:  # host callbacks, a full disk: recovery is slower, nothing worse
        with suppress(OSError):
            print(f"This program is not kept for later workers: {error!r}")


def _processor() -> str:
    """CPU programs use the instructions of the processor that compiled them."""
    details = Path("/proc/cpuinfo")
    flags = details.exists() and re.search(r"(?m)^(flags|Features).*", details.read_text())
    return flags[0] if flags else platform.processor()
