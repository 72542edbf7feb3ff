"""Accounts for the time from a fault or a resize to the next finished step."""

from dataclasses import dataclass, replace

from shoal.control.faults import Fault
from shoal.tracking.events import Incident


@dataclass(frozen=True)
class Outage:
    incident: Incident
    phase: str
    since: float
    slices: tuple[int, ...] = ()  # at work when a fault came: losing one now is the same incident
    blames_worker: bool = False  # for want of knowing that its host or a peer's was lost

    def enter(self, phase: str, now: float) -> "Outage":
        phases = dict(self.incident.phases_s)
        phases[self.phase] = round(phases.get(self.phase, 0) + max(0, now - self.since), 3)
        incident = replace(
            self.incident, phases_s=phases, downtime_s=round(sum(phases.values()), 3)
        )
        return replace(self, incident=incident, phase=phase, since=now)

    def blaming(self, fault: Fault) -> "Outage":
        incident = replace(self.incident, category=fault.category, cause=fault.cause)
        return replace(self, incident=incident, blames_worker=False)

    def end(self, restored_step: int, now: float) -> Incident:
        lost = max(0, self.incident.step - restored_step)
        return replace(self.enter("", now).incident, steps_lost=lost, over=True)
