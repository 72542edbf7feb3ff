"""`over_gloo.py CASE FOLDER ours|stock` repeats what Gloo gets wrong, and prints the results."""

import socket
import sys

import jax
import numpy as np
from jax.experimental import serialize_executable

import shoal
from shoal.worker.gloo import listen_only_on, use_gloo
from support.in_process import programs_of
from support.jobs import CONFORMANCE


def loaded_step(folder):
    """Its gathers race with those in its loops."""
    settings = {"cluster.devices_per_host": 2, "mesh.tensor": 2, "stages.0.optimizer.lr": 0}
    job = shoal.load_job(CONFORMANCE / "qwen3-moe-options/job.yaml", settings | {"run_dir": folder})
    [programs] = programs_of(job)
    kept = serialize_executable.serialize(programs.step)
    step = serialize_executable.deserialize_and_load(*kept, None, list(programs.mesh.devices.flat))
    model = programs.initial_model()
    carry, batch = programs.begin(model, None), programs.batches.train(1)
    for _ in range(50):
        model, carry, metrics = step(model, carry, (batch,), np.int32(1))
        yield float(metrics["grad_norm"])


def large_reduce_scatter(_):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 2)), ("pairs", "pair"))
    rows = jax.P(mesh.axis_names)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(), out_specs=rows, check_vma=False)
    def sums():
        own = np.ones((4096, 1), "f") * (1 + jax.lax.axis_index("pair"))
        return jax.lax.psum_scatter(own.repeat(1024, 1), "pair", tiled=True)

    for _ in range(16):
        yield from np.unique(np.asarray(sums())).tolist()


def main(case, folder, collectives):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    jax.config.update("jax_num_cpu_devices", 8)
    jax.distributed.initialize(
        address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    {"ours": use_gloo, "stock": listen_only_on}[collectives]("127.0.0.1")
    print(sorted(set({"step": loaded_step, "reduce_scatter": large_reduce_scatter}[case](folder))))


main(*sys.argv[1:])
