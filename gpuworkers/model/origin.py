"""Finds the user's app again from a freshly executed process."""

import sys
from multiprocessing.spawn import import_main_path
from pathlib import Path

import click
from celery.app.utils import find_app
from celery.utils import imports

from ..errors import ConfigError
from ..runtime import RUNTIMES, Runtime
from .protocol import Origin


def origin_of(runtime: Runtime, model: str) -> Origin:
    context = click.get_current_context(silent=True)
    argument = context.find_root().params.get("app") if context else None
    functions = [runtime.models[model]._hook, *(spec.function for spec in runtime.tasks_of(model))]
    modules = list(dict.fromkeys(function.__module__ for function in functions))
    main_file = getattr(sys.modules["__main__"], "__file__", None) if "__main__" in modules else None
    return Origin(
        sys_path=[*sys.path, str(Path.cwd())],
        app_argument=argument if isinstance(argument, str) else None,
        app_name=runtime.app.main,
        modules=[module for module in modules if module != "__main__"],
        main_file=main_file and str(Path(main_file).absolute()),
    )


def import_app(origin: Origin, model: str) -> Runtime:
    sys.path[:] = origin.sys_path
    if origin.main_file:
        imports.MP_MAIN_FILE = (
            origin.main_file
        )  # So that its tasks get the names that they have in the worker.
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
