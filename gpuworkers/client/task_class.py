"""Gives a GPU task the base class that an ordinary task of its app would have."""

from typing import Any, cast

from .task import GpuTask


def gpu_base(app: Any, base: type | None) -> type:
    """What to pass to Celery as `base=`: the given class, or else the app's own, with `GpuTask` beneath it.

    Celery looks up `app.Task` only when it first needs a task, so an app may assign it after its tasks are
    declared. This placeholder puts the real bases in its own place at that moment, when Celery subclasses it.
    """

    class Deferred(type):
        def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
            if not bases:
                return super().__new__(cls, name, bases, namespace)
            return type(name, _bases(base or app.Task), namespace)

    return cast("type", Deferred("DeferredBase", (), {}))


def _bases(base: type) -> tuple[type, ...]:
    if issubclass(base, GpuTask):
        return (base,)
    return (GpuTask,) if issubclass(GpuTask, base) else (base, GpuTask)
