"""Accounts for the time from a fault or a resize to the next finished step."""

from dataclasses import dataclass, replace

from shoal.control.policy.faults import Fault
from shoal.tracking.events import Incident

_ECHO_S = 45.0  # a silent host is given up within this


@dataclass(frozen=True)
class Outage:
    incident: Incident
    phase: str
    since: float
    slices: tuple[int, ...] = ()  # at work when a fault came
    opened_at: float = 0.0
    blames_worker: bool = False  # for want of knowing that its host or a peer's was lost

    def includes(self, lost_slice: int, now: float) -> bool:
        """Whether losing this slice is the same incident, heard of again."""
        return lost_slice in self.slices and now - self.opened_at <= _ECHO_S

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
