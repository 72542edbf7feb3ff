"""One stage of training the language model: what trains, on which losses."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.errors import JobError
from shoal.job.spec import Split, StageSpec
from shoal.kit.gradient_stage import GradientStage
from shoal.kit.optim.protocol import Arrays
from shoal.kit.parameters import Trained, match_mask
from shoal.parallel.layout import Layout
from shoal.trainer import Batch, Metrics, Model, StepBytes
from shoal_trainers.lm.config import MoeConfig
from shoal_trainers.lm.cost.flops import flops_per_token
from shoal_trainers.lm.cost.memory import Footprint
from shoal_trainers.lm.hf.names import layer_of, tensor_names
from shoal_trainers.lm.kernels.cross_entropy import cross_entropy
from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.model import router
from shoal_trainers.lm.model.context import Context, Readings, span_of
from shoal_trainers.lm.model.decoder import Decoder
from shoal_trainers.lm.model.rope import Rotation
from shoal_trainers.lm.parallel.collectives import Devices
from shoal_trainers.lm.parallel.sharding import Placement


class MoeStage(GradientStage):
    honours = GradientStage.honours | {"remat", "offload_activations", "reshard_after_forward"}

    def __init__(
        self,
        spec: StageSpec,
        layout: Layout,
        config: MoeConfig,
        abstract: Model,
        assemble: Callable[[Model], Decoder],
    ) -> None:
        trained = _trained_parameters(spec, config, abstract)
        super().__init__(spec, layout, trained, config.objective.loss_weights)
        self.config, self._objective, self._assemble = config.model, config.objective, assemble
        self._devices = Devices.of(layout)
        self._placement = Placement(config.model, layout, abstract, _resharding(spec, layout))
        self._layers_trained: dict[str, Any] = {
            part.path: part.chosen.reshape(len(part.chosen), -1).any(1)
            for part in trained
            if part.chosen.ndim
        }
        windowed = config.model.window is not None
        self.kernels = Kernels(layout.accelerator, spec.mesh.use_ring_of_experts, windowed)
        per_token = flops_per_token(config, abstract, trained, spec.data.seq_len)
        self.flops_per_step = per_token * spec.data.batch_size * spec.data.seq_len
        self._examples: dict[Split, Callable[[np.ndarray], Batch]] = {}

    def examples(self, split: Split, indices: np.ndarray) -> Batch:
        from shoal.data.examples import TokenExamples  # checking a job need not wait for Grain

        if split not in self._examples:
            self._examples[split] = TokenExamples(self.spec, split)
        return self._examples[split](indices)

    def forward(self, model: Model, batch: Batch, wanted: set[str]) -> Readings:
        """The wanted readings and the experts' `load`, each [layer, row, token or expert, ...].

        `lm` and `logits` count as one layer's. A loss comes in parts that add up to its total.
        """
        devices = self._devices
        # Rows are filled up until the devices that share them can have equal parts.
        sharing = math.prod(self.layout.sizes[axis] for axis in devices.sequence.axes)
        filler = -batch["inputs"].shape[1] % sharing
        rows, parts = self.layout.batch_axes, devices.sequence.axes or None
        at_rest = self._placement.at_rest

        @partial(
            jax.shard_map,
            in_specs=(at_rest, jax.P(rows)),
            out_specs=(jax.P(None, rows, parts), jax.P(None, rows)),
            check_vma=False,
        )
        def on_each_device(model: Model, batch: Batch) -> tuple[Readings, Readings]:
            batch = jax.tree.map(lambda array: jnp.pad(array, [(0, 0), (0, filler)]), batch)
            readings = self._read(model, batch, frozenset(wanted))
            by_row = {"load": readings.pop("load")} if "load" in readings else {}
            return readings, devices.sequence.sum(by_row)

        with self._precision():
            by_token, by_row = on_each_device(jax.reshard(model, at_rest), batch)
        return by_token | by_row

    def gradients(self, model: Model, batch: Batch) -> tuple[Arrays, Metrics, Any]:
        with self._precision():  # the kernels' backward passes are traced after `forward` returns
            return super().gradients(model, batch)

    def step_bytes(self, model: Model) -> StepBytes:
        gradients, temporaries, _ = super().step_bytes(model)
        main = any(part.clip_group == "main" for part in self.trained)
        config = MoeConfig.model_construct(model=self.config, objective=self._objective)
        footprint = Footprint(config, self.spec, self.layout, self._placement, self.kernels, main)
        on_device, on_host = footprint.total()
        return StepBytes(gradients, temporaries + on_device, on_host)

    def counts(self, batch: Batch) -> Arrays:
        real = batch["segment_ids"] > 0
        return {
            "lm": batch["loss_mask"].sum(),
            "indexer": real.sum(),
            "indexer/recall": real.sum(),
            "balance": real.any(1).sum(),
        }

    def totals(self, model: Model, batch: Batch, evaluating: bool) -> tuple[Arrays, Any]:
        names = {term: term for term in self.loss_weights}
        names |= {"recall": "indexer/recall"} if evaluating and self.config.has_indexer else {}
        readings = self.forward(model, batch, set(names))
        totals = {name: readings[reading].mean(0).sum() for reading, name in names.items()}
        return totals, readings["load"].sum(1) if "load" in readings else None

    def _precision(self) -> AbstractContextManager[Any]:
        """By default accelerators round float32 operands, to TF32 or bfloat16."""
        rounds = self.layout.accelerator != "cpu" and self.config.dtype == "float32"
        return jax.default_matmul_precision("highest") if rounds else nullcontext()

    def _read(self, model: Model, batch: Batch, wanted: frozenset[str]) -> Readings:
        """On one device, which has shards of the model and the whole of its rows."""
        context = Context(
            real=batch["segment_ids"] > 0,
            span=span_of(batch["positions"], self.config.window),
            rotation=Rotation.at(batch["positions"], self.config),
            devices=self._devices,
            kernels=self.kernels,
            sparse=self._objective.indexer_sparse_training,
            wanted=wanted,
        )
        decoder, own = self._assemble(model), self._devices.sequence.own(batch, 1)
        trains, savings = self._layers_trained, self.spec.memory.policy
        hidden, readings = decoder(own["inputs"], context, self._placement, trains, savings)
        for name in readings.keys() & {"recall", "balance"}:
            readings[name] = jnp.where(own["segment_ids"] > 0, readings[name], 0)
        if wanted & {"lm", "logits"}:
            x, head = decoder.norm(hidden), decoder.head(self._placement)
        if "lm" in wanted:
            loss = cross_entropy(
                x, head, own["targets"], own["loss_mask"], self.kernels.scored_tokens
            )
            readings["lm"] = loss.reshape(1, 1, 1)
        if "logits" in wanted:
            readings["logits"] = (x.astype(jnp.float32) @ head.T)[None]
        return {name: readings[name] for name in readings.keys() & {*wanted, "load"}}

    def after_update(self, model: Model, statistics: Any) -> tuple[Model, Metrics]:
        if (load := statistics) is None:  # [routed layer, expert]
            return model, {}
        model, first = dict(model), 0
        for stack, (layers, _) in enumerate(self.config.stacks):
            if (bias := f"stacks.{stack}.mlp.gate.{router.BIAS}") not in model:
                continue
            moves = self._layers_trained.get(f"stacks.{stack}.mlp.gate.weight")
            if (rate := self._objective.router_bias_rate) and moves is not None:
                moved = router.rebalanced(model[bias], load[first : first + len(layers)], rate)
                model[bias] = jnp.where(moves[:, None], moved, model[bias])
            first += len(layers)
        relative = load / jnp.maximum(load.mean(-1, keepdims=True), 1e-9)
        routed = np.array(self.config.routed_layers)
        return model, {
            "moe/load": jnp.where(routed[:, None], load[np.cumsum(routed) - 1], 0),
            "moe/load_max": relative.max(),
            "moe/load_min": relative.min(),
            "moe/idle_experts": jnp.mean(load == 0),
        }


def _resharding(spec: StageSpec, layout: Layout) -> bool | int:
    given, sharing = spec.memory.reshard_after_forward, layout.devices // layout.slices
    setting = f"{spec.key('memory.reshard_after_forward')} = {str(given).lower()}"
    if given is not True and layout.size("pipeline") > 1:
        raise JobError(f"{setting}: a pipeline would keep a copy for each row; set it to true")
    if not isinstance(given, bool) and sharing % given:
        raise JobError(f"{setting}: should divide the {sharing} devices of a slice")
    return given


def _trained_parameters(spec: StageSpec, config: MoeConfig, abstract: Model) -> list[Trained]:
    """Those that the mask allows and an active loss reaches."""
    names = {p: tensor_names(p, config.model) for p in abstract if not p.endswith(router.BIAS)}
    reached = np.vectorize(_reached_by_losses(config), otypes=[bool])
    trained = []
    for path, allowed in match_mask(spec, names).items():
        if (chosen := np.asarray(allowed & reached(names[path]))).any():
            group = "indexer" if ".indexer." in path else "main"
            trained.append(Trained(path, abstract[path].shape, chosen, group))
    if not trained:
        weights = config.objective.model_dump(
            exclude={"indexer_sparse_training", "router_bias_rate"}
        )
        raise JobError(
            f"{spec.key('trainable_parameters_mask')} = "
            f"{list(spec.trainable_parameters_mask or [])} with {spec.key('objective')} = "
            f"{weights} leaves nothing to train: the indexer learns from its own loss alone, and "
            "the rest from the others; widen the mask or give a loss a weight"
        )
    return trained


def _reached_by_losses(config: MoeConfig) -> Callable[[str], bool]:
    losses = config.objective.loss_weights
    last_routed = int(max(np.flatnonzero(config.model.routed_layers), default=-1))

    def reached(name: str) -> bool:
        if ".indexer." in name:
            return "indexer" in losses
        if "lm" in losses or "balance" not in losses:
            return "lm" in losses
        # The balance loss alone reaches what comes before the last router.
        if (layer := layer_of(name)) is None:
            return "embed_tokens" in name
        return layer < last_routed or (layer == last_routed and "experts." not in name)

    return reached
