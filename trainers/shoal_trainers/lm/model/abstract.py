"""The decoder's structure without its weights."""

from flax import nnx

from shoal.kit.nnx_state import by_path, dotted
from shoal.trainer import Model
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.model.decoder import Decoder
from shoal_trainers.lm.roles import Roles


class AbstractDecoder:
    """Knows each parameter's shape, dtype and role, by its dotted path."""

    def __init__(self, config: ModelConfig) -> None:
        self._graph, self._state = nnx.split(nnx.eval_shape(lambda: Decoder(config, nnx.Rngs(0))))
        self.shapes: Model = by_path(self._state)
        self.roles: Roles = {dotted(*path): v.role for path, v in nnx.to_flat_state(self._state)}

    def bind(self, model: Model) -> Decoder:
        """Returns a decoder that holds these arrays."""
        state = nnx.map_state(lambda path, v: v.replace(model[dotted(*path)]), self._state)
        return nnx.merge(self._graph, state)
