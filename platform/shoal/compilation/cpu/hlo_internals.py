"""XLA's HLO parser and printer, which JAX keeps private."""

from collections.abc import Callable
from typing import TypeAlias

from jax._src.lib import hlo

Shape: TypeAlias = hlo.Shape


def rewrite_as_text(serialized_module: bytes, *passes: Callable[[str], str]) -> bytes | None:
    """Returns the module after the passes, or None if they change nothing."""
    options = hlo.HloPrintOptions()
    options.print_large_constants = True
    module = hlo.HloModule.from_serialized_hlo_module_proto(serialized_module)
    text = original = module.to_string(options)
    for rewrite in passes:
        text = rewrite(text)
    if text == original:
        return None
    return hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
