"""Shoal's compiled step without Shoal's platform: in a bare loop, and under Ray Train.

python benchmarks/peers.py bare JOB RANK PORT
python benchmarks/peers.py ray-train JOB

Each finished step adds a line to `steps.jsonl` beside the job file.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import shoal


def train(job_file: str, with_checkpoints: bool) -> None:
    """On each of the processes that `jax.distributed` has joined."""
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    from shoal.compilation.abstract_stage import AbstractStage, model_shapes
    from shoal.compilation.cache import CompilationCache, SignedStore
    from shoal.job.spec import StageSpec
    from shoal.parallel.device_mesh import make_mesh
    from shoal.parallel.layout import Layout
    from shoal.trainer import build_trainer
    from shoal.worker.compiled_stage import CompiledStage
    from shoal.worker.executables import Executables
    from shoal.worker.gloo import use_gloo
    from shoal.worker.peers import Peers

    use_gloo("127.0.0.1")
    job, folder = shoal.load_job(job_file), Path(job_file).parent
    spec = StageSpec.model_validate_json((folder / "stage.json").read_text())
    trainer, hosts = build_trainer(job), jax.process_count()
    layout, peers = Layout.of(spec, job.cluster, hosts), Peers("main")
    mesh = make_mesh(layout, jax.devices())
    abstract = AbstractStage(trainer, model_shapes(trainer), spec, layout, mesh)
    published = SignedStore(folder / "executables", b"")  # so that no restart compiles again
    executables = Executables(CompilationCache.of_this_machine(), published, peers)
    stage = CompiledStage(abstract, executables.get)
    options = ocp.CheckpointManagerOptions(
        job.checkpoint.every_steps, job.checkpoint.keep, cleanup_tmp_directories=True
    )
    manager = with_checkpoints and ocp.CheckpointManager(folder / "checkpoints", options=options)
    if done := (manager and manager.latest_step()) or 0:
        wanted = ocp.args.StandardRestore([abstract.model, abstract.carry])
        model, carry = manager.restore(done, args=wanted)
    else:
        model = stage.initial_model()
        carry = stage.begin(model, None)

    workers, batch = peers.gather(os.getpid()), stage.batches.train(done + 1)
    with (folder / "steps.jsonl").open("a") as record:
        for step in range(done + 1, spec.last_step + 1):
            model, carry, metrics = stage.step(model, carry, (batch,), np.int32(step))
            batch = stage.batches.train(step + 1)
            jax.block_until_ready(metrics)
            if jax.process_index() == 0:
                print(json.dumps([time.time(), step, hosts, workers]), file=record, flush=True)
            if manager and step % job.checkpoint.every_steps == 0:
                manager.save(step, args=ocp.args.StandardSave([model, carry]))


def bare(job_file: str, rank: str, port: str) -> None:
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    train(job_file, with_checkpoints=False)


def ray_train(job_file: str) -> None:
    import ray
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as autoscaling
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.jax import JaxConfig, JaxTrainer

    def watch_the_cluster() -> None:
        """Ray Train's view of the nodes is refreshed every 20 s, and no setting changes that."""
        view = autoscaling.get_or_create_autoscaling_coordinator()
        while True:
            ray.get(view._tick.remote())
            time.sleep(0.5)

    ray.init(log_to_driver=False)
    threading.Thread(target=watch_the_cluster, daemon=True).start()
    JaxTrainer(
        lambda: train(job_file, with_checkpoints=True),
        jax_config=JaxConfig(use_gpu=True),  # with JAX_PLATFORMS=cpu, this joins CPU processes
        scaling_config=ScalingConfig(num_workers=(1, 2), elastic_resize_monitor_interval_s=1),
        run_config=RunConfig(
            storage_path=str(Path(job_file).parent / "ray-train"),
            failure_config=FailureConfig(max_failures=-1),
        ),
    ).fit()


if __name__ == "__main__":
    {"bare": bare, "ray-train": ray_train}[sys.argv[1]](*sys.argv[2:])
