"""Times expert dispatch and combine, forward and backward. The experts only apply the gate."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.parallel.expert.dispatch import dispatch_and_combine
from shoal_trainers.lm.parallel.expert.rounds import ShardedExperts

PRESETS = {
    "qwen3": {"hidden": 2048, "experts": 128, "top_k": 8},
    "kimi_k2": {"hidden": 7168, "experts": 384, "top_k": 8},
}
GROUP = Group(("expert",))


def program(method: str, experts: int, mesh: jax.sharding.Mesh) -> Callable[..., Any]:
    def gated(_: None, x: jax.Array, expert_ids: jax.Array, gates: jax.Array) -> jax.Array:
        local = jnp.where(expert_ids < experts // mesh.size, gates, 0)
        return (x * local.sum(1, keepdims=True)).astype(x.dtype)

    def on_each_device(tokens: jax.Array, expert_ids: jax.Array, gates: jax.Array) -> Any:
        sharded = ShardedExperts(gated, experts // mesh.size, GROUP, GROUP)
        y, vjp = jax.vjp(
            lambda x, g: dispatch_and_combine(method, sharded, None, x, expert_ids, g),
            tokens,
            gates,
        )
        return y, vjp(y)

    rows = jax.P(GROUP.axes)
    return jax.jit(
        jax.shard_map(on_each_device, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    )


def routing(tokens: int, experts: int, top_k: int, skew: float) -> np.ndarray:
    """Expert n is chosen in proportion to n ** -skew, so the first device gets the most."""
    noise = np.random.default_rng(0).gumbel(size=(tokens, experts))
    return np.argsort(skew * np.log(np.arange(experts) + 1) - noise)[:, :top_k].astype(np.int32)


def seconds(run: Callable[..., Any], *arguments: Any) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        jax.block_until_ready(run(*arguments))
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=PRESETS)
    for flag in ("--hidden", "--experts", "--top-k"):
        parser.add_argument(flag, type=int, help="default: the preset's")
    parser.add_argument("--tokens", type=int, default=256, help="on each device")
    parser.add_argument("--cpu-devices", type=int, default=4, help="if there is no accelerator")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.set_defaults(**PRESETS[parser.parse_args().preset])
    given = parser.parse_args()
    if min(given.hidden, given.top_k, given.tokens, given.cpu_devices) < 1:
        parser.error("sizes should be positive")
    jax.config.update("jax_num_cpu_devices", given.cpu_devices)
    mesh = jax.sharding.Mesh(jax.devices(), GROUP.axes)
    if given.experts % mesh.size or given.top_k > given.experts:
        parser.error(
            f"--experts should be a multiple of the {mesh.size} devices, and at least --top-k"
        )

    count, rows = given.tokens * mesh.size, jax.NamedSharding(mesh, jax.P(GROUP.axes))
    tokens = jax.device_put(jnp.ones((count, given.hidden), given.dtype), rows)
    gates = jax.device_put(jnp.full((count, given.top_k), 1 / given.top_k), rows)
    for ring in (False, True):
        method = Kernels(jax.default_backend(), ring).dispatch
        run = program(method, given.experts, mesh)
        for name, skew in {"uniform": 0, "skewed": 1}.items():
            expert_ids = routing(count, given.experts, given.top_k, skew)
            busiest = np.bincount(expert_ids.ravel() * mesh.size // given.experts).max()
            taken = seconds(run, tokens, jax.device_put(expert_ids, rows), gates)
            print(
                f"{method:7}{name:8}{1e3 * taken:9.1f} ms {count / taken:12,.0f} tokens/s  "
                f"busiest device {busiest * mesh.size / expert_ids.size:.1f}x its share"
            )


if __name__ == "__main__":
    main()
