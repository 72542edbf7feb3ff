"""Notices about settings that the job accepts, but that will not do what they say."""

from collections.abc import Iterator

from shoal.data.sources import text_files
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.trainer import IdleSetting
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.cost.device_share import DeviceShare
from shoal_trainers.lm.objective import Objective


def idle_model_keys(model: ModelConfig) -> Iterator[str]:
    """Names the idle keys that the job sets. Those from a checkpoint's config are left out."""
    for keys, reason in model.idle_keys():
        if given := [f"model.{key}" for key in keys if model.is_set_by_job(key)]:
            verb = "has" if len(given) == 1 else "have"
            yield f"{', '.join(given)} {verb} no effect: {reason}"


def load_balancing(
    spec: StageSpec, model: ModelConfig, objective: Objective, trains_routers: bool
) -> Iterator[str]:
    if any(model.routed_layers) and model.moe.router_bias:
        return
    if objective.router_bias_rate not in (0, Objective().router_bias_rate):
        yield (
            f"objective.router_bias_rate = {objective.router_bias_rate} has no effect: "
            "this model has no router bias"
        )
    selective = trains_routers and model.moe.top_k < model.moe.num_experts
    if selective and not objective.balance_loss_weight:
        yield (
            f"stage {spec.name} trains the routers with no load balancing, since "
            f"{model.model_type} has no router bias and the balance loss is off; "
            f"set {spec.key('objective.balance_loss_weight')}, for example to 0.001"
        )


def expert_parallelism(spec: StageSpec, layout: Layout, model: ModelConfig) -> Iterator[str]:
    if not spec.mesh.use_ring_of_experts:
        return
    if not any(model.routed_layers):
        yield "mesh.use_ring_of_experts has no effect: no layer has experts"
    elif layout.size("experts") == 1:
        yield (
            "mesh.use_ring_of_experts has no effect: the expert-parallel group has one device; "
            "raise mesh.expert"
        )


def sequences(spec: StageSpec, model: ModelConfig) -> Iterator[str]:
    if spec.data.seq_len > model.max_position_embeddings:
        yield (
            f"data.seq_len = {spec.data.seq_len} is above model.max_position_embeddings = "
            f"{model.max_position_embeddings}: training uses the longer positions, but an export "
            "will state the lower limit; raise it"
        )
    if model.bos_token_id is not None and model.is_set_by_job("bos_token_id") and _on_ids(spec):
        yield (
            f"model.bos_token_id = {model.bos_token_id} has no effect on training: no token is "
            "added to data that is tokenized already"
        )


def precision(spec: StageSpec, layout: Layout, model: ModelConfig) -> Iterator[str | IdleSetting]:
    if (
        layout.accelerator != "cpu"
        and model.dtype != "bfloat16"
        and not model.is_set_by_job("dtype")
    ):
        yield (
            f"model.dtype is float32 by default, which is several times slower on a "
            f"{layout.accelerator.upper()} than bfloat16; set it to either"
        )
    if "bfloat16" not in (model.dtype, model.param_dtype):
        yield IdleSetting("optimizer.reduce_dtype", "on a float32 model")
    if "bfloat16" not in (model.param_dtype, spec.optimizer.moment_dtype):
        yield IdleSetting("optimizer.rounding", "while weights and moments are stored in float32")
    elif (
        model.param_dtype == "bfloat16" and not model.lora and spec.optimizer.rounding == "nearest"
    ):
        yield (
            "this run rounds its bfloat16 weights to the nearest value, which loses updates below "
            "about 0.2% of a weight; optimizer.rounding: stochastic keeps them"
        )


def slow_kernels(share: DeviceShare) -> Iterator[str]:
    """A float32 model is left out, since `precision` speaks for it."""
    accelerator, model = share.layout.accelerator, share.model
    if accelerator == "cpu" or (accelerator == "gpu" and model.dtype == "float32"):
        return
    has_sparse_kernel = accelerator == "gpu" and share.gathered_keys
    reasons = {
        "sparse attention falls": share.why_portable_gathered() if has_sparse_kernel else None,
        "dense attention falls": None if share.topk else share.why_portable_attention(),
        "the experts fall": share.why_portable_experts() if any(model.routed_layers) else None,
    }
    for what, reason in reasons.items():
        if reason:
            yield (
                f"{what} back to a portable kernel, which is slower: "
                f"the {accelerator.upper()}'s kernel needs {reason}"
            )


def _on_ids(spec: StageSpec) -> bool:
    """Tells whether the stage trains on no text. A job planned without data has no fingerprints."""
    return "train" in spec.fingerprints and not text_files(spec.data, "train")
