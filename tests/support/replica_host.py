"""`replica_host.py RUN_DIR ADDRESS RANK` saves and restores as one of two hosts."""

import io
import json
import sys
from types import SimpleNamespace

import jax
import numpy as np

from shoal.checkpoint import commits
from shoal.storage.paths import as_path
from shoal.worker.channel import Channel
from shoal.worker.checkpointer import CheckpointDamaged, Checkpointer
from shoal.worker.gloo import use_gloo
from shoal.worker.peers import Peers
from support.bytes_read import bytes_read


def main(run_dir, address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    use_gloo("127.0.0.1")
    mesh = jax.make_mesh((2, 2), ("data", "fsdp"))
    random = np.random.default_rng(0)
    values = {"large": random.random((4096, 4096), "f"), "small": random.random((64, 64), "f")}
    sharding = jax.NamedSharding(mesh, jax.P(None, "fsdp"))
    model = {
        name: jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        for name, array in values.items()
    }
    folder, reports, peers = as_path(run_dir) / "checkpoints", io.StringIO(), Peers("test")
    lease = SimpleNamespace(number=1, check=lambda: None, check_generation=lambda _: None)
    checkpointer = Checkpointer(folder, lease, 1, Channel(reports), peers)

    def save(step):
        checkpointer.save(step, model, {}, False, lambda: None)
        checkpointer.wait()
        manifests = peers.gather(json.loads(reports.getvalue().splitlines()[-1])["checksum"])
        if manifests:
            commits.commit(folder, step, manifests)
        peers.barrier()

    save(1)  # it imports much
    start = bytes_read()
    save(2)
    saved = bytes_read()
    abstract = {
        n: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for n, a in model.items()
    }
    restored, _ = checkpointer.restore(2, abstract, {})
    result = {"save": saved - start, "restore": bytes_read() - saved}
    result["exact"] = all(
        array.sharding == sharding and np.array_equal(shard.data, values[name][shard.index])
        for name, array in restored.items()
        for shard in array.addressable_shards
    )
    if rank == 1:
        file = max(folder.glob("1/model/*_1/d/*"), key=lambda file: file.stat().st_size)
        file.write_bytes(bytes(file.stat().st_size))
    peers.barrier()
    try:
        checkpointer.restore(1, abstract, {})
    except CheckpointDamaged as error:
        result["damage"] = str(error)
    (folder.parent / f"result-{rank}.json").write_text(json.dumps(result))  # Gloo prints too


main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
