"""The layers' variable types. Neither is a `Param`, so dense optimizers ignore them."""

import jax
from flax import nnx

MUTABLE = ("embedding_tables", "embedding_pipeline")  # their collections in Linen


class TableState(nnx.Variable[jax.Array]):
    """A table's weights, or its optimizer state."""


class PipelineState(nnx.Variable[jax.Array]):
    """The ids, activations and gradients that a pipelined layer holds between two steps."""


for name, kind in zip(MUTABLE, (TableState, PipelineState), strict=True):
    nnx.register_variable_name(name, kind, overwrite=True)
