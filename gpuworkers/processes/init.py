"""The duties of PID 1, for a container that has no init: reap orphans, and pass signals on."""

import os
import signal
from typing import NoReturn

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_TYPED = {signal.SIGINT, signal.SIGQUIT}
_SI_KERNEL = 0x80


def leave_pid_1_to_an_init() -> None:
    """As PID 1, return in a child, and stay behind as its init. Call it before any thread is started.

    The program could not reap orphans itself, since it would take the exit status of its own children too.
    """
    if os.getpid() != 1:
        return
    awaited = {signal.SIGCHLD, *_FORWARDED}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if child := os.fork():
        _serve(child, awaited)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(child: int, awaited: set[signal.Signals]) -> NoReturn:
    while True:
        received = signal.sigwaitinfo(awaited)
        # What is typed at a terminal reaches the child too, which would count it as a second Ctrl-C.
        is_typed = received.si_signo in _TYPED and received.si_code == _SI_KERNEL
        if received.si_signo in _FORWARDED and not is_typed:
            os.kill(child, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)
