"""What workers assume of JAX's private parts, in a real distributed runtime of one process."""

import subprocess
import sys

from support.processes import PATIENCE_S, free_port

WORKER = """
import itertools, os, signal, sys, threading
import jax
from jax.experimental import multihost_utils
from shoal.worker.gloo import use_gloo
from shoal.worker.peers import Peers
from shoal.worker.preemption import on_preemption_notice

jax.config.update("jax_enable_preemption_service", True)
jax.distributed.initialize(
    sys.argv[1], 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1]
)
use_gloo("127.0.0.1")
results = open(sys.argv[2], "w")  # Gloo's threads print on standard output, in pieces
print(Peers("a").gather({"rank": 0}), Peers("b").broadcast(7), file=results)

mesh = jax.make_mesh((2,), ("x",), devices=jax.devices()[:2])
scatter = lambda: jax.lax.psum_scatter(jax.numpy.arange(2.0), "x", tiled=True)
scatter = jax.jit(jax.shard_map(scatter, mesh=mesh, in_specs=(), out_specs=jax.P("x"),
                                check_vma=False))
print(scatter().tolist(), "all_to_all" in scatter.lower().as_text(), file=results)

noticed = threading.Event()
on_preemption_notice(noticed.set)
os.kill(os.getpid(), signal.SIGTERM)
next(filter(multihost_utils.reached_preemption_sync_point, itertools.count()))
print(noticed.is_set(), file=results, flush=True)
os._exit(0)
"""


def test_the_store_the_collectives_and_the_signal_handler_are_where_workers_look(tmp_path):
    results = tmp_path / "results"
    command = [sys.executable, "-c", WORKER, f"127.0.0.1:{free_port()}", results]
    subprocess.run(command, check=True, timeout=PATIENCE_S)
    assert results.read_text().splitlines() == ["[{'rank': 0}] 7", "[0.0, 2.0] True", "True"]
