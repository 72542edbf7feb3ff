"""One training stage of a language model: its forward pass, losses and router-bias update."""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.errors import JobError
from shoal.job.limits import MAX_INT32
from shoal.job.spec import Split, StageSpec
from shoal.kit.accumulation import Maximum
from shoal.kit.gradient_stage import GradientStage
from shoal.kit.optim.protocol import Arrays
from shoal.parallel.layout import Layout
from shoal.trainer import Batch, IdleSetting, Metrics, Model, StepBytes, StepWork, Work
from shoal_trainers.lm import mtp, notices
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.balancing import LoadBalancer
from shoal_trainers.lm.config import LmConfig
from shoal_trainers.lm.cost.communication import microbatch_collectives
from shoal_trainers.lm.cost.device_share import DeviceShare
from shoal_trainers.lm.cost.flops import flops_per_token
from shoal_trainers.lm.cost.memory import ActivationMemory
from shoal_trainers.lm.cost.work import microbatch_work
from shoal_trainers.lm.kernels.cross_entropy import cross_entropy, cross_entropy_and_z_loss
from shoal_trainers.lm.kernels.mask import KeyRange
from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.model.abstract import AbstractDecoder
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.rope import Rotary
from shoal_trainers.lm.model.stack import Runner
from shoal_trainers.lm.parallel import replicas
from shoal_trainers.lm.parallel.groups import MeshGroups
from shoal_trainers.lm.parallel.sharding import WeightSharding
from shoal_trainers.lm.parallel.zigzag import to_zigzag
from shoal_trainers.lm.qk_clip import QkClip
from shoal_trainers.lm.roles import Role
from shoal_trainers.lm.trainable import trainable_parameters

if TYPE_CHECKING:
    from shoal.data.examples import TokenExamples


class LmStage(GradientStage):
    honours = GradientStage.honours.union(
        ("remat", "offload_activations", "reshard_after_forward", "reduce_dtype", "qk_clip")
    )

    def __init__(
        self, spec: StageSpec, layout: Layout, config: LmConfig, decoder: AbstractDecoder
    ) -> None:
        _check_length(spec, config.model)
        trained = trainable_parameters(spec, config, decoder)
        super().__init__(spec, layout, trained, config.objective.loss_weights)
        self.config, self._objective, self._decoder = config.model, config.objective, decoder
        self._groups = MeshGroups.of(layout)
        self._sharding = WeightSharding(
            self.config,
            layout,
            decoder.shapes,
            decoder.roles,
            _reshard_after_forward(spec, layout),
            reduces_in_float32=spec.optimizer.reduce_dtype != "bfloat16",
        )
        self._trained_layers: dict[str, Any] = {
            part.path: part.chosen.reshape(len(part.chosen), -1).any(1)
            for part in trained
            if part.chosen.ndim
        }
        stacks = self.config.active_stacks("mtp" in self.loss_weights)
        self._mtp_modules, bias_rate = sum(s.mtp for s in stacks), self._objective.router_bias_rate
        self._balancer = LoadBalancer(stacks, decoder.roles, self._trained_layers, bias_rate)
        threshold = spec.optimizer.qk_clip if spec.optimizer.name == "muon" else None
        qk_clip = QkClip(self.config, self._trained_layers, threshold) if threshold else None
        self._why_no_qk_clip = qk_clip and qk_clip.why_idle()
        self._qk_clip = None if self._why_no_qk_clip else qk_clip
        windowed = any(self.config.sliding_windows)
        self.kernels = Kernels(layout.accelerator, spec.mesh.use_ring_of_experts, windowed)
        seq_len = spec.data.seq_len
        self._flops = flops_per_token(
            self.config, self._objective, decoder.shapes, trained, seq_len
        )
        self.flops_per_step = self._flops.total * spec.data.batch_size * seq_len
        trains_main = any(part.clip_group == "main" for part in trained)
        self._share = DeviceShare(
            self.config, self._objective, spec, layout, self._sharding, self.kernels, trains_main
        )
        self._examples = cache(partial(_token_examples, spec))

    @property
    def frozen_arrays(self) -> set[str]:
        changed = {part.path for part in self.trained} | self._balancer.moving_biases.keys()
        return self._decoder.roles.keys() - changed

    def notices(self) -> Iterator[str | IdleSetting]:
        trains_routers = any(self._decoder.roles[p.path] is Role.ROUTER for p in self.trained)
        yield from notices.idle_model_keys(self.config)
        yield from notices.load_balancing(self.spec, self.config, self._objective, trains_routers)
        yield from notices.expert_parallelism(self.spec, self.layout, self.config)
        yield from notices.sequences(self.spec, self.config)
        yield from notices.precision(self.spec, self.layout, self.config)
        yield from notices.slow_kernels(self._share)
        if self._why_no_qk_clip:
            yield IdleSetting("optimizer.qk_clip", self._why_no_qk_clip)

    def examples(self, split: Split, indices: np.ndarray) -> Batch:
        return self._examples(split)(indices)

    def read_ahead(self, split: Split, indices: np.ndarray) -> None:
        self._examples(split).read_ahead(indices)

    def counts(self, batch: Batch) -> Arrays:
        token_mask = batch["segment_ids"] > 0
        scored = [each["loss_mask"].sum() for each in mtp.by_depth(batch, self._mtp_modules)]
        return {
            "lm": scored[0],
            "z": scored[0],
            "mtp": jnp.array(scored[1:]),
            "indexer": token_mask.sum(),
            "indexer/recall": token_mask.sum(),
            "balance": token_mask.any(1).sum(),
        }

    def totals(self, model: Model, batch: Batch, evaluating: bool) -> tuple[Arrays, Any]:
        terms = {term: term for term in self.loss_weights}
        terms |= {"recall": "indexer/recall"} if evaluating and self.config.indexer else {}
        clips = {"max_logit"} if self._qk_clip and not evaluating else set()
        outputs = self.forward(model, batch, set(terms) | clips)
        totals = {term: outputs[name].mean(0).sum() for name, term in terms.items()}
        if "mtp" in terms:  # each module has its own count
            totals["mtp"] = outputs["mtp"].sum((1, 2))
        statistics = {"load": outputs["load"].sum(1)} if "load" in outputs else {}
        return totals, statistics | {name: Maximum(outputs[name].max(1)) for name in clips}

    def forward(self, model: Model, batch: Batch, outputs: set[str]) -> Aux:
        """Returns the named outputs and the experts' `load`, each [layer, batch, ...].

        The names are `logits`, `recall`, `max_logit` and the loss terms. The head's outputs have
        one layer, or one for each MTP module. A loss comes in parts that add up to its total.
        """
        sequence, at_rest = self._groups.sequence, self._sharding.specs_of(model)
        # Sequences are padded to a multiple of the devices that shard them.
        parts = math.prod(self.layout.sizes[axis] for axis in sequence.axes)
        padding = -batch["inputs"].shape[1] % parts
        batch_axes = self.layout.batch_axes

        @partial(
            jax.shard_map,
            in_specs=(at_rest, jax.P(batch_axes)),
            out_specs=(jax.P(None, batch_axes, sequence.axes or None), jax.P(None, batch_axes)),
            check_vma=False,
        )
        def on_each_device(widened: Model, batch: Batch) -> tuple[Aux, Aux]:
            shards = {path: array.astype(model[path].dtype) for path, array in widened.items()}
            batch = jax.tree.map(lambda array: jnp.pad(array, [(0, 0), (0, padding)]), batch)
            per_token = self._local_forward(shards, batch, frozenset(outputs))
            per_sequence = {
                name: reduce(jax.lax.stop_gradient(per_token.pop(name)))
                for name, reduce in (("load", sequence.psum), ("max_logit", sequence.pmax))
                if name in per_token
            }
            return per_token, per_sequence

        widened = self._sharding.widened(model, [part.path for part in self.trained])
        with self.kernels.matmul_precision(self.config.dtype):
            per_token, per_sequence = on_each_device(jax.reshard(widened, at_rest), batch)
        return per_token | per_sequence

    def gradients(self, model: Model, batch: Batch) -> tuple[Arrays, Metrics, Any]:
        sharding, accumulates = self._sharding, self.layout.microbatches > 1
        shared = {
            p: r for p in self.trained if accumulates and (r := sharding.replica_axes(p.path))
        }
        tiled = {
            part.path: replicas.tile(model[part.path], sharding.at_rest[part.path], axes)
            for part, axes in shared.items()
        }
        # The kernels' backward passes are traced after `forward` has returned.
        with self.kernels.matmul_precision(self.config.dtype):
            gradients, metrics, statistics = super().gradients(model | tiled, batch)
        for part, axes in shared.items():
            like = jax.typeof(part.take(model[part.path]))
            dtype = like.dtype if self.spec.optimizer.reduce_dtype == "bfloat16" else jnp.float32
            total = replicas.sum_tiles(gradients[part.name].astype(dtype), like.sharding.spec, axes)
            gradients[part.name] = total.astype(jnp.float32)
        return gradients, metrics, statistics

    def after_update(self, model: Model, statistics: Any) -> tuple[Model, Metrics]:
        metrics: Metrics = {}
        if "load" in statistics:
            model = model | self._balancer.updated_biases(model, statistics["load"])
            metrics |= self._balancer.metrics(statistics["load"])
        if self._qk_clip:
            clipped, of_clip = self._qk_clip.clipped(model, statistics["max_logit"].value)
            model, metrics = model | clipped, metrics | of_clip
        return model, metrics

    def step_bytes(self, model: Model) -> StepBytes:
        gradients, temporaries, _ = super().step_bytes(model)
        on_device, on_host = ActivationMemory(self._share).total()
        return StepBytes(gradients, temporaries + on_device, on_host)

    def step_work(self) -> StepWork:
        count, trained = self.layout.microbatches, {part.path for part in self.trained}
        work = microbatch_work(self._share, self._flops)
        collectives = microbatch_collectives(self._share, trained)
        return StepWork(
            [Work(name, count * flops, count * traffic) for name, flops, traffic in work],
            [collective._replace(bytes=count * collective.bytes) for collective in collectives],
            in_float32=self.config.dtype == "float32",
        )

    def _local_forward(self, model: Model, batch: Batch, outputs: frozenset[str]) -> Aux:
        """Runs on one device, which has shards of the weights and its sequences at full length."""
        key_range, groups = KeyRange.causal(batch["positions"]), self._groups
        depths = mtp.by_depth(batch, self._mtp_modules * ("mtp" in outputs))
        depths, key_range = to_zigzag((depths, key_range), groups.query.size)
        positions = depths[0]["positions"]
        context = Context(
            token_mask=depths[0]["segment_ids"] > 0,
            key_range=key_range,
            rotary=Rotary.at(positions, self.config),
            indexer_rotary=Rotary.of_indexer(positions, self.config),
            groups=groups,
            kernels=self.kernels,
            sparse=self._objective.indexer_sparse_training,
            outputs=outputs,
            qk_clip=self.spec.optimizer.qk_clip if "max_logit" in outputs else None,
        )
        decoder, local = self._decoder.bind(model), groups.sequence.local_shard(depths, 1)
        runner = Runner(self._sharding, self.spec.memory.policy, self._trained_layers)
        hidden, aux = decoder([depth["inputs"] for depth in local], context, runner)
        for name in sorted(aux.keys() & {"recall", "balance"}):
            aux[name] = jnp.where(local[0]["segment_ids"] > 0, aux[name], 0)
        if outputs & {"lm", "z", "mtp", "logits"}:
            inputs = [decoder.head_inputs(x) for x in hidden]
            aux |= self._head_outputs(inputs, decoder.head(runner), local, outputs)
        return aux

    def _head_outputs(
        self, inputs: list[jax.Array], head: jax.Array, depths: list[Batch], outputs: frozenset[str]
    ) -> Aux:
        main, *modules = (
            (x, head, depth["targets"], depth["loss_mask"], self.kernels.loss_chunk_size)
            for x, depth in zip(inputs, depths, strict=True)
        )
        aux, groups = Aux(), self._groups
        if "z" in outputs:
            weights = self._objective.lm_loss_weight, self._objective.z_loss_weight
            aux["lm"], aux["z"] = cross_entropy_and_z_loss(*main, weights).reshape(2, 1, 1, 1)
        elif "lm" in outputs:
            aux["lm"] = cross_entropy(*main).reshape(1, 1, 1)
        if modules:
            aux["mtp"] = jnp.stack([cross_entropy(*each) for each in modules]).reshape(-1, 1, 1)
        if "logits" in outputs:
            in_order = groups.sequence.local_shard(groups.whole_sequences(inputs[0]), 1)
            aux["logits"] = (in_order.astype(jnp.float32) @ head.T)[None]
        return aux


def _token_examples(spec: StageSpec, split: Split) -> "TokenExamples":
    from shoal.data.examples import TokenExamples  # checking a job need not wait for Grain

    return TokenExamples(spec, split)


def _check_length(spec: StageSpec, model: ModelConfig) -> None:
    if (tokens := spec.data.batch_size * spec.data.seq_len) > MAX_INT32:
        raise JobError(
            f"data.batch_size = {spec.data.batch_size} times data.seq_len = {spec.data.seq_len} "
            f"is {tokens:,} tokens, and a step has at most {MAX_INT32:,}; lower one"
        )
    longest = model.max_position_embeddings
    if model.rope_parameters.rope_type == "dynamic" and spec.data.seq_len > longest:
        raise JobError(
            f"data.seq_len = {spec.data.seq_len}: model.rope_parameters.rope_type dynamic is "
            f"implemented up to model.max_position_embeddings = {longest}; shorten the sequences, "
            "or choose yarn"
        )


def _reshard_after_forward(spec: StageSpec, layout: Layout) -> bool | int:
    given, per_slice = spec.memory.reshard_after_forward, layout.devices // layout.slices
    setting = f"{spec.key('memory.reshard_after_forward')} = {str(given).lower()}"
    if given is not True and layout.size("pipeline") > 1:
        raise JobError(
            f"{setting}: a pipeline would keep a copy of the weights for each sequence; "
            "set it to true"
        )
    if not isinstance(given, bool) and per_slice % given:
        raise JobError(f"{setting}: should divide the {per_slice} devices of a slice")
    return given
