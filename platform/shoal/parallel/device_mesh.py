"""Assigns devices to the positions of a layout's mesh."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from shoal.job.mesh import AXES
from shoal.parallel.layout import Layout


def make_mesh(layout: Layout, devices: Sequence[jax.Device]) -> jax.sharding.Mesh:
    grid = arranged(layout, devices).reshape(*layout.sizes.values())
    explicit = (jax.sharding.AxisType.Explicit,) * len(layout.sizes)
    return jax.sharding.Mesh(grid, tuple(layout.sizes), explicit)


def arranged(layout: Layout, devices: Sequence[Any]) -> np.ndarray:
    """Returns a grid [slice, *AXES]. The inner axes get the fastest links."""
    devices = sorted(devices, key=lambda d: (_slice_of(d), d.process_index, d.id))
    slices = np.array(devices).reshape(layout.slices, -1)
    within = [layout.size_in_slice(axis) for axis in AXES]
    # A mesh may have more axes than a TPU slice's three.
    arrange = partial(mesh_utils.create_device_mesh, within, allow_split_physical_axes=True)
    return np.stack([arrange(list(one)) for one in slices])


def _slice_of(device: jax.Device) -> int:
    return getattr(device, "slice_index", 0) if device.platform == "tpu" else 0
