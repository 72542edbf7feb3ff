"""The `moe` trainer, as the platform sees it."""

from functools import cached_property

import jax
from flax import nnx

from shoal.data import tokenizers
from shoal.data.hub import local_path
from shoal.data.sources import Vocabulary, token_source
from shoal.errors import JobError
from shoal.job.schema import Data
from shoal.job.spec import Split, StageSpec
from shoal.layout import Layout
from shoal.trainer import Model, Source
from shoal_trainers.moe import sharding
from shoal_trainers.moe.config import ModelConfig, MoeConfig
from shoal_trainers.moe.decoder import Decoder, dotted
from shoal_trainers.moe.hub_weights import HubWeights
from shoal_trainers.moe.stage import MoeStage


class MoeTrainer:
    Config = MoeConfig

    def __init__(self, model: ModelConfig) -> None:
        self.config = model
        self._graph, self._state = nnx.split(nnx.eval_shape(lambda: Decoder(model, nnx.Rngs(0))))
        self._abstract = _arrays(self._state)

    def init(self, key: jax.Array) -> Model:
        return _arrays(nnx.state(Decoder(self.config, nnx.Rngs(key))))

    def partition(self, path: str, shape: tuple[int, ...]) -> jax.sharding.PartitionSpec:
        return sharding.partition(path, shape)

    def stage(self, spec: StageSpec, layout: Layout) -> MoeStage:
        experts, devices = self.config.n_routed_experts, layout.size(sharding.EXPERT)
        if any(self.config.routed_layers) and experts % devices:
            divisors = [n for n in range(1, experts + 1) if experts % n == 0]
            raise JobError(
                f"mesh.expert = {devices} does not divide model.n_routed_experts = {experts}; "
                f"set mesh.expert to one of {', '.join(map(str, divisors))}"
            )
        config = MoeConfig.model_validate({"model": self.config, "objective": spec.objective})
        return MoeStage(spec, layout, config, self._abstract, self._assemble)

    def source(self, data: Data, split: Split) -> Source:
        tokenizer = None
        if pretrained := self.config.pretrained:
            folder = local_path("model.pretrained", pretrained, tokenizers.FILES)
            tokenizer = str(folder) if (folder / tokenizers.FILES[0]).exists() else None
        vocabulary = Vocabulary(self.config.vocab_size, tokenizer, self.config.eos_token_id)
        return token_source(data, split, vocabulary)

    def weights_fingerprint(self) -> str | None:
        if self._weights is None:
            return None
        self._weights.check(self._abstract)
        return self._weights.fingerprint()

    def load(self, abstract: Model) -> Model:
        return self._weights.load(abstract) if self._weights else {}

    @cached_property
    def _weights(self) -> HubWeights | None:
        return HubWeights(self.config.pretrained, self.config) if self.config.pretrained else None

    def _assemble(self, model: Model) -> Decoder:
        state = nnx.map_state(lambda path, kind: kind.replace(model[dotted(*path)]), self._state)
        return nnx.merge(self._graph, state)


def _arrays(state: nnx.State) -> Model:
    return {dotted(*path): variable.get_value() for path, variable in nnx.to_flat_state(state)}
