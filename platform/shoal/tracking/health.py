"""Warnings about the training itself: a loss spike, a loss that does not move, idle experts."""

import math
import shlex
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean, median, stdev

from shoal.tracking import events
from shoal.tracking.history import History

_WINDOW, _FEWEST_STEPS = 50, 10
_SPIKE_DEVIATIONS, _SPIKE_FRACTION = 6, 0.2  # a spike is above the recent losses by both
_SKIPPED_BEFORE = 5  # the batch that does the harm comes before the loss that shows it
_STARVED, _FEWEST_TOKENS = 0.1, 16  # of the mean load; and the least mean load that can tell


class Health:
    """Follows one launch. A step that is trained again gives no second warning."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._stage, self._step = "", 0
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._collapsed_tables = 0

    def warnings(self, event: events.Event) -> Iterator[str]:
        """Call it after the history has the event."""
        match event:
            case events.Stepped(step, stage, values) if step > self._step:
                if stage != self._stage:
                    self._recent.clear()
                self._stage, self._step = stage, step
                if math.isfinite(loss := values.get("loss", math.nan)):
                    yield from self._spike(loss)
                    self._recent.append(loss)
                    yield from self._stall()
            case events.Tabulated(step, "moe/load", rows):
                yield from self._collapse(step, rows)

    def _spike(self, loss: float) -> Iterator[str]:
        recent = [*self._recent][-2 * _FEWEST_STEPS :]
        if len(recent) < _FEWEST_STEPS or loss <= max(recent):
            return
        usual = median(recent)
        if loss - usual > max(_SPIKE_DEVIATIONS * stdev(recent), _SPIKE_FRACTION * abs(usual)):
            self._recent.clear()
            yield (
                f"the loss jumped from about {usual:.4g} to {loss:.4g} at step {self._step}. "
                f"If it does not come back, {self._rollback()}"
            )

    def _rollback(self) -> str:
        launch, step = self._history.launch, self._step
        saved = max((kept for kept in self._history.checkpoints if kept < step - 1), default=0)
        if not (launch and saved):
            return "lower the learning rate or lengthen its warm-up, and run again with --fresh"
        earlier = [list(skip) for skip in launch.job.get("skip_batches", ())]
        skips = [*earlier, [max(saved + 1, step - _SKIPPED_BEFORE), step]]
        run = launch.job["run_dir"]
        overrides = [f"run_dir={run}-from-{saved}", f"start_from.run={run}"]
        overrides += [f"start_from.step={saved}", f"skip_batches={skips}".replace(" ", "")]
        return (
            f"stop the run while it still has checkpoint {saved}, and roll back with your job and "
            f"overrides in the place of JOB:\n  shoal run JOB {shlex.join(overrides)}"
        )

    def _stall(self) -> Iterator[str]:
        """Judges a stage once, soon after its warm-up, if it trains what no stage has before."""
        stages = self._history.launch.stages if self._history.launch else []
        if not (spec := next((each for each in stages if each["name"] == self._stage), None)):
            return
        judged_after = min(spec["steps"], spec["optimizer"]["warmup_steps"] + _WINDOW)
        masks = [earlier["trainable_parameters_mask"] for earlier in stages[: spec["index"]]]
        is_due = self._step == spec["first_step"] + judged_after - 1
        if (
            not is_due
            or spec["trainable_parameters_mask"] in masks
            or len(self._recent) < 2 * _FEWEST_STEPS
        ):
            return
        third = len(losses := [*self._recent]) // 3
        before, after = fmean(losses[:third]), fmean(losses[-third:])
        noise = stdev(losses[-third:]) * math.sqrt(2 / third)
        if after - before > max(3 * noise, _SPIKE_FRACTION * abs(before)):
            yield (
                f"the loss has risen from about {before:.4g} to {after:.4g} in stage "
                f"{self._stage}; lower optimizer.lr, or lengthen its warm-up"
            )
        elif abs(before - after) <= max(3 * noise, 1e-3 * abs(before)):
            yield (
                f"the loss has not moved from about {after:.4g} in the last {len(losses)} steps of "
                f"stage {self._stage}; check optimizer.lr = {spec['optimizer']['lr']:g}, "
                "trainable_parameters_mask, and the data with `shoal preview`"
            )

    def _collapse(self, step: int, layers: Sequence[Sequence[float]]) -> Iterator[str]:
        """Routing is uneven in the first steps, so it must be so twice in a row, or at the end."""
        starved, layer = max((_starved(loads), number) for number, loads in enumerate(layers))
        is_collapsed = 4 * starved >= len(layers[layer])
        self._collapsed_tables = self._collapsed_tables + 1 if is_collapsed else 0
        is_last = step == self._history.total_steps and self._collapsed_tables == 1
        if self._collapsed_tables == 2 or is_last:
            experts = len(layers[layer])
            yield (
                f"the experts have collapsed: at step {step}, {starved} of the {experts} "
                f"in layer {layer} get under a tenth of the mean load; raise "
                "objective.balance_loss_weight or objective.router_bias_rate"
            )


def _starved(loads: Sequence[float]) -> int:
    mean = fmean(loads)
    return sum(load < _STARVED * mean for load in loads) if mean >= _FEWEST_TOKENS else 0
