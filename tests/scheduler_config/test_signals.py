"""A signal stops a job once, wherever in the program it arrives."""

import signal
import sys
import time

import pytest

from contractile.scheduler_config.signals import stopping_on_signals


class Signalling:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


class Failing:
    def __del__(self):
        raise ValueError


@pytest.mark.parametrize("seconds", [0, 30])
def test_a_signal_during_a_finalizer_is_not_lost(seconds, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (dropped := []).append)
    with pytest.raises(KeyboardInterrupt), stopping_on_signals():
        Signalling()
        time.sleep(seconds)
    assert not dropped


def test_other_errors_of_finalizers_are_still_reported(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (dropped := []).append)
    with stopping_on_signals():
        Failing()
    assert [x.exc_type for x in dropped] == [ValueError]
    assert sys.unraisablehook == dropped.append
