import math

import pytest

from shoal.tracking.events import Committed, Launched, Stepped
from shoal.tracking.replay_check import Replays


def launched(accelerator="cpu", lr=1):
    return Launched(1, "id", {"cluster": {"accelerator": accelerator}}, {}, None, [{"lr": lr}], 0)


def steps(first, *losses, devices=2):
    return [Stepped(n, "s", {"loss": x, "devices": devices}) for n, x in enumerate(losses, first)]


def checked(*events):
    replays = Replays()
    for event in events:
        replays.apply(event)
    return replays.compared, [difference["step"] for difference in replays.differences]


def test_on_cpu_one_bit_is_a_difference_and_what_follows_from_it_is_not_another():
    first, again = steps(1, 1.0, math.nan, 3.0, 4.0), steps(1, 1.0, math.nan, 3 + 5e-16, 9.0)
    assert checked(launched(), *first, *again) == (3, [3])


@pytest.mark.parametrize(("again", "found"), [((1.0005, 1.0015), []), ((1.0015, 1.0), [2])])
def test_elsewhere_the_tolerance_grows_with_each_step(again, found):
    assert checked(launched("gpu"), *steps(1, 1.0, 1.0, 1.0), *steps(2, *again))[1] == found


def test_passes_on_another_mesh_are_not_compared_nor_are_those_that_follow_from_them():
    two, one = steps(1, 1.0, 2.0, 3.0), steps(1, 1.1, devices=1)
    assert checked(launched(), *two, *one, Committed(1, [1]), *steps(2, 2.1, 3.1)) == (0, [])


@pytest.mark.parametrize(("lr", "result"), [(1, (1, [2])), (2, (0, []))])
def test_a_new_launch_is_compared_unless_its_settings_differ(lr, result):
    assert checked(launched(), *steps(1, 1.0, 2.0), launched(lr=lr), *steps(2, 2.5)) == result


def test_falling_back_past_a_damaged_checkpoint_is_still_compared():
    saved = [Committed(1, [1]), Committed(2, [1, 2])]
    assert checked(launched(), *steps(1, 1.0, 2.0, 3.0), *saved, *steps(2, 2.0, 3.0)) == (2, [])


def test_nothing_is_compared_after_steps_whose_first_pass_is_forgotten():
    """They may have been trained again on another mesh."""
    first = steps(1, *[1.0] * 5000)
    again = [*steps(1000, 1.1, devices=1), *steps(1001, *[1.1] * 4000)]
    assert checked(launched(), *first, *again) == (0, [])
