"""Accounts for the time from a fault or a resize to the next finished step."""

from dataclasses import dataclass, replace

from shoal.control.policy.faults import Fault
from shoal.tracking.events import Incident, RestoredFrom

_SAME_INCIDENT_S = 45.0  # a silent host is declared lost within this


@dataclass(frozen=True)
class Outage:
    """An incident that is not over yet, and the phase of recovery that it is in."""

    incident: Incident
    phase: str
    since: float
    slices: frozenset[int] = frozenset()  # in use when the fault came
    opened_at: float = 0.0
    provisional: bool = False  # a worker is blamed, but a lost host may yet prove to be the cause

    def includes(self, lost_slice: int, now: float) -> bool:
        """Returns whether the loss of this slice belongs to this incident."""
        return lost_slice in self.slices and now - self.opened_at <= _SAME_INCIDENT_S

    def enter(self, phase: str, now: float) -> "Outage":
        phases = dict(self.incident.phases_s)
        phases[self.phase] = round(phases.get(self.phase, 0) + max(0, now - self.since), 3)
        incident = replace(
            self.incident, phases_s=phases, downtime_s=round(sum(phases.values()), 3)
        )
        return replace(self, incident=incident, phase=phase, since=now)

    def with_root_cause(self, fault: Fault) -> "Outage":
        incident = replace(self.incident, category=fault.category, cause=fault.cause)
        return replace(self, incident=incident, provisional=False)

    def after_step(self, step: int) -> "Outage":
        """The report of a step may arrive after that of the fault which followed it."""
        return replace(self, incident=replace(self.incident, step=step))

    def resuming(self, step: int, source: RestoredFrom | None) -> "Outage":
        lost = max(0, self.incident.step - step)
        return replace(self, incident=replace(self.incident, steps_lost=lost, restored_from=source))

    def end(self, now: float) -> Incident:
        return replace(self.enter("", now).incident, over=True)
