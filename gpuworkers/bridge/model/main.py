"""The model process. It starts with its pin in its environment or with no card, and never touches a queue."""

import faulthandler
import gc
import logging
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from celery import signals
from celery.exceptions import SoftTimeLimitExceeded

from ...errors import GpuWorkersError
from ...frameworks.base import is_out_of_memory
from ...model.loading import adapter_for, load_failure, load_model
from ...model.memory_limit import watching_memory
from ...model.preloading import Preloaded
from ...model.protocol import Boot, Broken, Dormant, Loaded, Preload, RanOut, Stuck
from ...model.runner import Runner
from ...model.serving import Link, serve
from ...model.sleeping import sleeping_when_told
from ...processes.stacks import answer_on
from ...runtime import Runtime
from ..upstream.app import forbid_waiting_for_results
from ..upstream.current import keep_stacks_by_thread
from .origin import import_app
from .startup import start_up
from .tracer import CeleryTracer

logger = logging.getLogger(__name__)

SWITCH_INTERVAL_SECONDS = 0.0005
"""So that the thread that feeds the card does not wait 5 ms for one that stores results."""


def _raise_soft_limit(*_: object) -> None:
    raise SoftTimeLimitExceeded


def boot_model(boot: Boot) -> Runtime:
    # The cap comes first, since the user's module may use the framework as it is imported.
    sys.path[:] = boot.origin.sys_path
    adapter_for(boot.slot).cap(boot.slot)
    runtime = import_app(boot.origin, boot.slot.name)
    if boot.settings is not None:  # Not the file's, which a failed reload may have left wrong.
        runtime.settings = boot.settings
    runtime.in_worker = True
    forbid_waiting_for_results()
    keep_stacks_by_thread(runtime.app.tasks[spec.name] for spec in runtime.tasks_of(boot.slot.name))
    start_up(runtime.app, boot)
    del sys.argv[1:]
    load_model(runtime, boot.slot)
    return runtime


def _await_the_wake(order: Preload, link: Link, messages: Iterator[Any]) -> Boot:
    """Whatever goes wrong in here, the model loads in a fresh process, which may do better."""
    preloaded, why = None, None
    try:
        preloaded = Preloaded(order)
    except BaseException as error:
        why = str(error) if isinstance(error, GpuWorkersError) else f"An import failed with {error!r}."
    gc.freeze()  # Or a full collection during the load would walk all that was imported.
    link.report(Dormant(why))
    boot: Boot = pickle.loads(next(messages))
    if preloaded is not None:
        try:
            preloaded.pin(boot)
        except GpuWorkersError as error:
            why = str(error)
    if why is not None:
        logger.warning("%s cannot use the imports that it kept, and loads afresh. %s", boot.slot.name, why)
        link.report(Stuck())
        os._exit(1)
    return boot


def main(link_descriptor: int, tokens: int, stacks: int) -> int:
    answer_on(stacks)
    faulthandler.enable(all_threads=False)
    os.set_inheritable(tokens, False)
    # A service manager may signal every process of the unit. It is the worker that ends this one.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGUSR1, _raise_soft_limit)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    link = Link(link_descriptor)
    messages = link.messages()
    first: Boot | Preload = pickle.loads(next(messages))
    boot = _await_the_wake(first, link, messages) if isinstance(first, Preload) else first
    try:
        runtime = boot_model(boot)
    except BaseException as error:
        if boot.slot.gpu is not None and is_out_of_memory(error):
            link.report(RanOut())
            if next(messages).has_room:  # A framework that failed to start may not try again.
                link.report(Stuck())
                os._exit(1)
        link.report(load_failure(boot.slot, error))
        os._exit(1)
    most_memory = runtime.app.either(
        "worker_max_memory_per_child", boot.origin.flags.get("max_memory_per_child")
    )
    runner = Runner(
        runtime,
        boot.slot,
        CeleryTracer(runtime, boot.slot, boot.hostname),
        watching_memory(link.report, most_memory),
    )
    if not (runner.variants and runner.variants.names):  # A frozen variant could never be freed.
        gc.freeze()  # Or each full collection walks the framework's million objects, and stalls the card.

    def loaded() -> Loaded:
        return Loaded(runner.held(), runtime.model(boot.slot.name).version, runner.variants)

    link.report(loaded())
    try:
        serve(runner, link, sleeping_when_told(messages, link.report, boot.slot, loaded), tokens)
    except BaseException:  # Such as sys.exit() in a task. Threads that it left must not keep this alive.
        traceback.print_exc()
        os._exit(1)
    if runner.broken:
        link.report(Broken(runner.broken))
        os._exit(1)  # A framework's own clean-up may hang on a broken context.
    signals.worker_process_shutdown.send(sender=boot.hostname, pid=os.getpid(), exitcode=0)
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:4])))
