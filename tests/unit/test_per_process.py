import signal

from gpuworkers.processes.per_process import PerProcess


def test_a_signal_handler_that_asks_during_the_making_gets_the_object_that_is_kept():
    made, given_to_handler = [], []

    def make():
        made.append(this := object())
        if len(made) == 1:
            signal.raise_signal(signal.SIGUSR1)
        return this

    kept = PerProcess(make)
    before = signal.signal(signal.SIGUSR1, lambda *_: given_to_handler.append(kept()))
    try:
        assert [kept()] == given_to_handler == [kept()]
    finally:
        signal.signal(signal.SIGUSR1, before)
