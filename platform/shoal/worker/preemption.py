"""JAX catches SIGTERM and has all ranks agree on a step, but does not say which rank got it."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable


def on_preemption_notice(callback: Callable[[], None]) -> None:
    """Calls back from a thread, then lets JAX see the signal. Use once JAX has connected."""
    handler_of = ctypes.pythonapi["PyOS_getsig"]
    handler_of.restype = ctypes.CFUNCTYPE(None, ctypes.c_int)
    jax_handler = handler_of(int(signal.SIGTERM))
    signals, sink = os.pipe()
    os.set_blocking(sink, False)

    def relay() -> None:
        while os.read(signals, 1)[0] != signal.SIGTERM:
            pass
        callback()
        jax_handler(signal.SIGTERM)

    threading.Thread(target=relay, daemon=True).start()
    # The wake-up file is written at once, but an event loop may have borrowed that role. The
    # handler always runs, but only when the main thread is back in Python.
    signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, lambda number, _: os.write(sink, bytes([number])))
    signal.siginterrupt(signal.SIGTERM, False)
