"""The run's metrics on Ray's Prometheus endpoint, as `ray_shoal_<name>{run="<job's name>"}`."""

import time
from typing import get_args

from ray.util.metrics import Gauge

from shoal.tracking.events import RunState
from shoal.tracking.history import History

_EVERY_S = 2.0
_METRICS = {
    "loss": "loss",
    "eval_loss": "eval/loss",
    "grad_norm": "grad_norm",
    "step_seconds": "step_time_s",
    "tokens_per_second": "tokens_per_s",
    "mfu": "mfu",
    "memory_active_bytes": "memory/active_bytes",
    "memory_peak_bytes": "memory/peak_bytes",
    "memory_planned_bytes": "memory/planned_bytes",
}


class Gauges:
    def __init__(self, run: str) -> None:
        self._run, self._updated_at = run, 0.0
        self._gauges: dict[str, Gauge] = {}

    def update(self, history: History) -> None:
        """Sets every gauge. Call it often, since Ray drops a gauge that is not set again."""
        if time.monotonic() - self._updated_at < _EVERY_S:
            return
        self._updated_at, incidents = time.monotonic(), history.incidents
        values = {
            "step": history.step,
            "total_steps": history.total_steps,
            "committed_step": max(history.checkpoints, default=0),
            "hosts": len(history.hosts),
            "goodput": history.goodput,
            "incidents": len(incidents),
            "steps_lost": sum(incident.steps_lost for incident in incidents),
            "downtime_seconds": sum(incident.downtime_s for incident in incidents),
        }
        values |= {name: history.latest[m] for name, m in _METRICS.items() if m in history.latest}
        for name, value in values.items():
            self._set(name, value)
        for state in get_args(RunState):
            self._set("state", state == history.state, state=state)

    def _set(self, name: str, value: float, **tags: str) -> None:
        if name not in self._gauges:
            description = f"Shoal's {name.replace('_', ' ')}"
            self._gauges[name] = Gauge(f"shoal_{name}", description, ("run", *tags))
        self._gauges[name].set(float(value), {"run": self._run, **tags})
