"""The layers' kinds of variable. Neither is a `Param`, so dense optimizers pass them by."""

import jax
from flax import nnx

MUTABLE = ("embedding_tables", "embedding_pipeline")  # their collections in Linen


class TableState(nnx.Variable[jax.Array]):
    """A table, or its optimizer's state."""


class PipelineState(nnx.Variable[jax.Array]):
    """Ids, activations and gradients on their way from one step to the next."""


for name, kind in zip(MUTABLE, (TableState, PipelineState), strict=True):
    nnx.register_variable_name(name, kind, overwrite=True)
