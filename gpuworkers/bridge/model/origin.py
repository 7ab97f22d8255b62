"""Finds the user's app again from a freshly executed process."""

import sys
from collections.abc import Iterable
from multiprocessing.spawn import import_main_path
from pathlib import Path, PosixPath
from types import NoneType
from typing import cast

import click
from celery.app.utils import find_app
from celery.utils import imports
from celery.utils.text import str_to_list

from ...errors import ConfigError
from ...model.protocol import Origin
from ...runtime import RUNTIMES, Runtime


def origin_of(runtime: Runtime, model: str) -> Origin:
    context = click.get_current_context(silent=True)
    argument = context.find_root().params.get("app") if context else None
    functions = [runtime.models[model]._hook, *(spec.function for spec in runtime.tasks_of(model))]
    modules = list(dict.fromkeys(function.__module__ for function in functions))
    main_file = getattr(sys.modules["__main__"], "__file__", None) if "__main__" in modules else None
    modules += str_to_list(runtime.worker_flags.get("include")) or []
    return Origin(
        sys_path=[*sys.path, str(Path.cwd())],
        app_argument=argument if isinstance(argument, str) else None,
        app_name=runtime.app.main,
        modules=[module for module in modules if module != "__main__"],
        main_file=main_file and str(Path(main_file).absolute()),
        argv=list(sys.argv),
        flags={name: value if _is_plain(value) else None for name, value in runtime.worker_flags.items()},
        overrides=list(context.args) if context and runtime.worker_flags else [],
    )


def _is_plain(value: object) -> bool:
    """Whether a process can unpickle it before it has imported the app."""
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, cast("Iterable[object]", value)))
    return type(value) in (NoneType, bool, int, float, str, PosixPath)


def import_app(origin: Origin, model: str) -> Runtime:
    sys.path[:] = origin.sys_path
    sys.argv[:] = origin.argv or sys.argv[:1]
    if origin.main_file:
        # So that its tasks get the names that they have in the worker.
        imports.MP_MAIN_FILE = origin.main_file
        import_main_path(origin.main_file)
    if origin.app_argument:
        find_app(origin.app_argument).loader.import_default_modules()
    for module in origin.modules:
        imports.import_from_cwd(module)
    for runtime in RUNTIMES:
        if model in runtime.models and runtime.app.main == origin.app_name:
            return runtime
    raise ConfigError(
        f"A fresh process cannot find model {model!r} by importing {', '.join(origin.modules) or 'the app'}. "
        "Declare it at the top level of a module, or use --pool=solo."
    )
