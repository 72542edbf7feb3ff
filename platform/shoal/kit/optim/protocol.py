"""What a gradient stage asks of an optimizer."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax

from shoal.job.optimizer import Optimizer as OptimizerConfig
from shoal.kit.parameters import Trained

Arrays = dict[str, jax.Array]


class Optimizer(Protocol):
    """Its methods are pure. Parameters and gradients are keyed by `Trained.name`.

    Its state is a tree of arrays whose global shapes do not depend on the mesh. The state is part
    of the carry, so it is sharded, checkpointed and restored with the rest.
    """

    carry_key: str  # where the carry, and so every checkpoint, holds its state

    def init(self, parameters: Arrays, previous: Any | None) -> Any:
        """Returns the initial state. `previous` is what the last stage had under `carry_key`."""

    def update(
        self, parameters: Arrays, state: Any, gradients: Arrays, lr: jax.Array, finite: jax.Array
    ) -> tuple[Arrays, Any]:
        """Returns the new parameters and state, or the old ones where `finite` is false.

        The gradients are not yet clipped. They are float32, though under `offload_optimizer`
        they may have their parameters' type. Skipping is the optimizer's job, since offloaded
        state can be chosen between only while it is on the device.
        """


# (settings, the trained parameters, `memory.offload_optimizer`, `cluster.accelerator`)
OptimizerFactory = Callable[[OptimizerConfig, Sequence[Trained], bool, str], Optimizer]
