"""One host's shares, through its real store and link. test_snapshots.py has several hosts."""

import threading
from multiprocessing import Pipe

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.control.ray.snapshot_server import OtherHosts, SnapshotServer
from shoal.control.ray.snapshot_store import SnapshotStore
from shoal.worker.protocol import SnapshotId
from shoal.worker.snapshots import messages
from shoal.worker.snapshots.host_link import HostLink
from shoal.worker.snapshots.reader import SnapshotDamaged, SnapshotReader
from shoal.worker.snapshots.schedule import SnapshotCosts
from shoal.worker.snapshots.tiling import Tiling
from shoal.worker.snapshots.writer import ShareWriter

P = jax.P
RANDOM = np.random.default_rng(0)
MODEL = {
    "matrix": RANDOM.normal(size=(12, 24)).astype(np.float32),
    "stack": RANDOM.normal(size=(3, 24, 2)).astype(jnp.bfloat16),
}
CARRY = {"count": np.int32(7), "flags": np.arange(12) % 3 == 0, "none": np.zeros((0, 4), np.int8)}
LAYOUTS = [
    ((1, 1), {}),
    ((2, 2), {"matrix": P("x", "y"), "stack": P(None, ("y", "x")), "flags": P("y")}),
    ((3, 4), {"matrix": P(None, ("x", "y")), "stack": P("x"), "flags": P("x")}),
]


def placed(layout, model=MODEL):
    mesh = jax.make_mesh(layout[0], ("x", "y"))
    carry = CARRY | {"key": jax.random.split(jax.random.key(3), 12)}
    specs = layout[1] | {"key": layout[1].get("flags", P())}
    return tuple(
        {n: jax.device_put(a, jax.NamedSharding(mesh, specs.get(n, P()))) for n, a in part.items()}
        for part in (model, carry)
    )


def abstract(state):
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), state
    )


def assert_same(found, wanted):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.sharding.is_equivalent_to(theirs.sharding, theirs.ndim)
        assert bool((ours == theirs).all())


class Host:
    def __init__(self):
        self.store, (ours, theirs), self.kept = SnapshotStore(), Pipe(), None
        self.store.begin(1, None)
        server = SnapshotServer(self.store, OtherHosts(None, None), 1, int)
        server._holders = {0: []}  # there is no other host
        threading.Thread(target=server.serve, args=[ours], daemon=True).start()
        self.link = HostLink(theirs)

    def take(self, writer, step, state):
        snapshot = SnapshotId(step, 1)
        buffer = self.link.claim(messages.Claim(snapshot, writer.index, writer.size, self.kept))
        writer.copy(state, buffer)
        self.link.ask(messages.Seal(writer.finish(snapshot, buffer), self.kept, False))
        self.kept = snapshot
        return buffer[: writer.size]

    def restore(self, step, like):
        return SnapshotReader(self.link, SnapshotId(step, 1)).restore(abstract(like))


@pytest.mark.parametrize("saved", LAYOUTS, ids=lambda layout: str(layout[0]))
def test_a_snapshot_restores_on_any_mesh_and_shares_no_memory_with_the_result(saved):
    host, state = Host(), placed(saved)
    buffer = host.take(ShareWriter(*abstract(state), ()), 1, state)
    restored = [host.restore(1, placed(layout)) for layout in LAYOUTS]
    buffer[:] = 0
    for found, layout in zip(restored, LAYOUTS, strict=True):
        assert_same(found, placed(layout))


def test_two_buffers_serve_for_ever_and_each_gets_the_frozen_arrays():
    host, buffers = Host(), set()
    writer = ShareWriter(*abstract(placed(LAYOUTS[1])), frozen=["matrix"])
    states = [placed(LAYOUTS[1], MODEL | {"stack": MODEL["stack"] + n}) for n in range(6)]
    for step in range(1, 6):
        buffers.add(host.take(writer, step, states[step]).ctypes.data)
        assert {share.snapshot.step for share in host.store.whole()} == {max(1, step - 1), step}
        for kept in {max(1, step - 1), step}:
            assert_same(host.restore(kept, states[0]), states[kept])
    assert len(buffers) == 2


def test_a_flipped_bit_is_never_restored():
    host, state, found = Host(), placed(LAYOUTS[0]), 0
    buffer = host.take(ShareWriter(*abstract(state), ()), 1, state)
    for offset in range(0, len(buffer), 37):
        buffer[offset] ^= 1
        try:
            assert_same(host.restore(1, state), state)  # it was in the padding between tiles
        except SnapshotDamaged:
            found += 1
        buffer[offset] ^= 1
    assert found > 0.8 * len(buffer) / 37


def test_a_claim_gets_nothing_from_a_stale_generation_or_beyond_the_machines_memory():
    store = SnapshotStore()
    store.begin(2, None)
    assert store.claim(messages.Claim(SnapshotId(1, 1), 0, 64, None)) is None
    assert store.claim(messages.Claim(SnapshotId(1, 2), 0, 1 << 50, None)) is None


@pytest.mark.parametrize(
    ("spec", "shares"), [(P(), [0] * 4), (P("y"), [0, 1, 0, 1]), (P("x", "y"), [0, 1, 2, 3])]
)
def test_hosts_with_the_same_tiles_have_the_same_share_and_jax_agrees_on_who_holds_what(
    spec, shares
):
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    array = jax.ShapeDtypeStruct((8, 8), np.float32, sharding=jax.NamedSharding(mesh, spec))
    tiling = Tiling.of(array, mesh.axis_names, np.arange(8).reshape(2, 4) // 2)
    assert tiling.shares[::2] == shares
    holders = {}
    for device, share in zip(mesh.devices.flat, tiling.shares, strict=True):
        index = array.sharding.devices_indices_map(array.shape)[device]
        holders.setdefault(tuple(cut.indices(8)[:2] for cut in index), set()).add(share)
    tiles = tiling.covering("", ((0, 8), (0, 8)))
    assert {box: set(tiling.holders("", position)) for position, box in tiles} == holders


def test_auto_spends_a_hundredth_of_the_time_and_leaves_time_for_sealing():
    costs = SnapshotCosts()
    assert costs.interval(step_s=1) == 1
    costs.add(2.0, 0.1), costs.add(0.25, 0.1)
    assert (costs.interval(step_s=1), costs.interval(step_s=30)) == (25, 1)
    costs.add(0.25, 40)
    assert costs.interval(step_s=1) == 40
