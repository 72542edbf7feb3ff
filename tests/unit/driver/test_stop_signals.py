import signal
from contextlib import suppress

import pytest

from shoal.driver.stop_signals import StopSignals


def test_a_ctrl_c_that_a_library_swallows_still_ends_the_launch():
    with StopSignals(print) as signals:
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signals.defer()


def test_the_first_ctrl_c_asks_for_a_stop_and_the_second_insists():
    before = signal.getsignal(signal.SIGINT)
    with StopSignals(print) as signals:
        signals.defer()
        signal.raise_signal(signal.SIGINT)
        assert signals.stop.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is before
