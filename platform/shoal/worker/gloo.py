"""Makes collectives between CPU devices private and correct. Uses JAX's private API."""

from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.lax.parallel import reduce_scatter_p
from jax._src.lib import _jax
from jax.extend import xla
from jax.interpreters import mlir

from shoal.compilation.cpu.all_reduce_buckets import bucket_all_reduces
from shoal.compilation.cpu.collective_order import order_collectives
from shoal.compilation.cpu.hlo_internals import rewrite_as_text
from shoal.worker.jax_internals import coordination_client


def use_gloo(address: str) -> None:
    """Call after `jax.distributed.initialize`, and before any device is used."""
    listen_only_on(address)
    _rewrite_collectives()


def listen_only_on(address: str) -> None:
    """By default, Gloo listens on whatever the host's name resolves to."""

    def make_client() -> Any:
        client = coordination_client()
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _rewrite_collectives() -> None:
    """`make test-extended` also runs the stock collectives, and so tells when they are fixed."""
    xla.register_hlo_module_transformation(
        lambda module: rewrite_as_text(module, bucket_all_reduces, order_collectives),
        name="shoal_collectives",
        stage=xla.PipelineStage.POST_SCHEDULER,
        platforms="cpu",
    )
    lowering = mlir.lower_fun(_reduce_scatter, multiple_results=False)
    mlir.register_lowering(reduce_scatter_p, lowering, platform="cpu")


def _reduce_scatter(
    x: jax.Array, *, scatter_dimension: int, axis_size: int, tiled: bool, **group: Any
) -> jax.Array:
    """Gloo's own overwrites large arrays while it still sends them (JAX issue 40830)."""
    axis = scatter_dimension
    shares = x.reshape(*x.shape[:axis], axis_size, -1, *x.shape[axis + 1 :]) if tiled else x
    received = jax.lax.all_to_all(shares, split_axis=axis, concat_axis=0, **group)
    return received.sum(0, x.dtype)
