"""An NNX module's state as a model: arrays by dotted path."""

from flax import nnx

from shoal.trainer import Model


def dotted(*parts: object) -> str:
    return ".".join(map(str, parts))


def by_path(state: nnx.State) -> Model:
    """A module may also hold arrays outside any variable."""
    return {
        dotted(*path): leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        for path, leaf in nnx.to_flat_state(state)
    }
