"""One call of `decide`: its own copy of the state, and the commands that it collects."""

from dataclasses import dataclass, field, replace

from rpds import HashTrieSet

from shoal.control.policy import messages
from shoal.control.policy.faults import Fault
from shoal.control.policy.outage import Outage
from shoal.control.policy.state import State
from shoal.tracking import events


@dataclass
class Transition:
    state: State
    now: float
    commands: list[messages.Command] = field(default_factory=list)

    def warn(self, text: str) -> None:
        self.commands.append(events.Notice(text))

    def kill(self, fault: Fault | None = None) -> None:
        """Ends the workers. The generation lasts until its hosts have said what they hold."""
        if live := self.state.live:
            self.state.generation = replace(live, awaited=HashTrieSet(live.hosts), ended_by=fault)
            self.commands += [messages.Kill(), events.HostsAssigned([])]

    def end(self, outcome: events.RunState, detail: str = "") -> None:
        state = self.state
        self.kill()
        if state.outage and outcome != "finished":
            state.outage = state.outage.resuming(state.committed_step, None)
        self.close_outage()
        self.publish(outcome, detail)

    def publish(self, run_state: events.RunState, detail: str = "") -> None:
        if (change := events.StateChanged(run_state, detail)) != self.state.published:
            self.state.published = change
            self.commands.append(change)

    def open_outage(
        self,
        category: events.IncidentCategory,
        cause: str,
        step: int,
        phase: str,
        since: float,
        slices: frozenset[int] = frozenset(),
    ) -> None:
        """Records an incident, whose downtime from `since` until now was spent in `phase`."""
        state = self.state
        if state.outage:  # the two must not count the same seconds
            since = max(since, state.outage.since)
            self.close_outage(since)
        state.incidents += 1
        lost = max(0, step - max(state.saved_step, state.snapshots.latest_step))  # as far as known
        incident = events.Incident(state.incidents, category, cause, step, lost, 0.0, {})
        state.outage = Outage(incident, phase, since, slices, self.now).enter("wait", self.now)
        self.commands.append(state.outage.incident)

    def enter_phase(self, phase: str) -> None:
        if self.state.outage:
            self.state.outage = self.state.outage.enter(phase, self.now)

    def close_outage(self, at: float | None = None) -> None:
        if outage := self.state.outage:
            self.commands.append(outage.end(at or self.now))
            self.state.outage = None
