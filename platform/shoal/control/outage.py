"""Accounts for the time from a fault or a resize to the next finished step."""

from dataclasses import dataclass, replace

from shoal.tracking.events import Incident


@dataclass(frozen=True)
class Outage:
    incident: Incident
    phase: str
    since: float

    def enter(self, phase: str, now: float) -> "Outage":
        phases = dict(self.incident.phases_s)
        phases[self.phase] = round(phases.get(self.phase, 0) + max(0, now - self.since), 3)
        downtime = round(sum(phases.values()), 3)
        return Outage(replace(self.incident, phases_s=phases, downtime_s=downtime), phase, now)

    def end(self, restored_step: int, now: float) -> Incident:
        lost = max(0, self.incident.step - restored_step)
        return replace(self.enter("", now).incident, steps_lost=lost, over=True)
