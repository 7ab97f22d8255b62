"""What our handlers have in common."""

from collections.abc import Awaitable
from typing import Any, TypeVar

from flower.api import BaseApiHandler
from flower.views import BaseHandler
from tornado.web import HTTPError

from ...calls.error_text import escaped_lines
from ...errors import BrokerError
from ...settings.units import format_size
from .. import notes, words
from . import charts, figures
from .watch import PoolWatch

T = TypeVar("T")


class Refusal(HTTPError):
    def __init__(self, status: int, sentence: str) -> None:
        super().__init__(status, "%s", sentence)
        self.sentence = sentence


class PoolHandler(BaseHandler):
    """It keeps Flower's own rules of access. A `Refusal` is a page, or from the API a line of text."""

    def initialize(self, watch: PoolWatch) -> None:
        self.watch = watch

    def get_template_namespace(self) -> dict[str, Any]:
        modules = {"charts": charts, "figures": figures, "notes": notes, "words": words}
        functions = {"escaped_lines": escaped_lines, "format_size": format_size}
        return {**super().get_template_namespace(), **modules, **functions}

    async def from_redis(self, reading: Awaitable[T]) -> T:
        try:
            return await reading
        except BrokerError as error:
            raise Refusal(503, str(error)) from None

    def write_error(self, status_code: int, **details: Any) -> None:
        _, error, _ = details.get("exc_info", (None, None, None))
        if isinstance(error, Refusal) and not isinstance(self, BaseApiHandler):
            self.render("gpus-refusal.html", sentence=error.sentence)
        else:
            super().write_error(status_code, **details)
