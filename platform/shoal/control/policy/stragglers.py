"""Finds the ranks that are steadily slower than the rest."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import median_low

from shoal.control.policy.hosts import listed
from shoal.control.policy.state import Generation
from shoal.control.policy.transition import Transition
from shoal.tracking import events
from shoal.worker.protocol import Pace

CHECK_EVERY_S = 5.0
_INPUT_SHARE, _INPUT_S = 0.1, 0.02  # a rank must be late by this much of a step, and by this long
_PROBE_RATIO = 1.5


def check(change: Transition, live: Generation) -> None:
    """Reports them, and no more: a slow host still trains faster than none."""
    state = change.state
    state.generation = replace(live, paces_checked_at=change.now)
    if len(live.paces) < len(live.hosts):
        return
    slow = _find(live.paces, live.watchdog.step_time_s or 0)
    found = {live.nodes[rank]: f"as rank {rank}, {slow[rank]}" for rank in sorted(slow)}
    if found.keys() != state.stragglers.keys():
        for node in (node for node in found if node not in state.stragglers):
            change.warn(
                f"node {node.address} ({node.id[:8]}) is steadily slow: {found[node]}. "
                "Every step waits for it; check its disk and its load, or drain it"
            )
        state.stragglers = found
        change.commands.append(events.Straggling(listed(found)))


def _find(paces: Mapping[int, Pace], step_s: float) -> dict[int, str]:
    """Returns what is slow about each such rank."""
    usual_input_s = median_low(pace.input_s for pace in paces.values())
    usual_probe_s = median_low([p.probe_s for p in paces.values() if p.probe_s] or [0.0])
    found = {}
    for rank, pace in paces.items():
        if (late_s := pace.input_s - usual_input_s) > max(_INPUT_S, _INPUT_SHARE * step_s):
            found[rank] = f"it takes {late_s:.2f} s longer than the others to read a batch"
        elif pace.probe_s and (ratio := pace.probe_s / usual_probe_s) > _PROBE_RATIO:
            found[rank] = f"a device takes {ratio:.1f} times as long as the others for a matmul"
    return found
