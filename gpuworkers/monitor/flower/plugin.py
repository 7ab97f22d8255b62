"""Attaches the GPUs page, the metrics and the GPU queues to Flower as it starts."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from flower.app import rewrite_handler

from ...bridge.upstream.flower import before_start, load_templates_with
from ...runtime import runtime_of
from . import password
from .views import routes
from .watch import PoolWatch

_OUR_TEMPLATES = Path(__file__).parent
_INSERTS = {
    "navbar.html": ("gpus-tab.html", "</ul>"),
    "worker.html": (
        "gpus-limits.html",
        '<table class="table table-bordered table-striped caption-top worker-limits',
    ),
}
"""By template of Flower's, one of ours and the text that it goes before."""


@cache
def install() -> None:
    password.offer_flag()
    before_start(_extend)


def _extend(flower: Any) -> None:
    password.apply_flag(flower.options)
    if flower.options.basic_auth:
        flower.add_transform(password.Challenge)
    if not hasattr(flower.capp, "_gpuworkers"):  # The process may hold other apps than Flower's.
        return
    runtime = runtime_of(flower.capp)
    if runtime.models_only:  # A user's own app keeps Flower's default.
        password.stay_on_loopback_without_one(flower.options)
    runtime.uses_models = False
    watch = PoolWatch(flower, runtime)
    prefix = flower.options.url_prefix
    # Routes that are added later are tried before Flower's own.
    flower.add_handlers(".*", [rewrite_handler(each, prefix) if prefix else each for each in routes(watch)])
    load_templates_with(flower, partial(_template, Path(flower.settings["template_path"])))
    flower.io_loop.spawn_callback(watch.follow_workers)


def _template(flowers: Path, name: str) -> str:
    """One of Flower's or of ours."""
    ours = _OUR_TEMPLATES / name
    source = (ours if ours.exists() else flowers / name).read_text(encoding="utf-8")
    if name in _INSERTS:
        insert, before = _INSERTS[name]
        return source.replace(before, f'{{% include "{insert}" %}}{before}', 1)
    return source
