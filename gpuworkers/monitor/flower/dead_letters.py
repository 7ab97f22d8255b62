"""The list of dead letters, with Retry and Purge."""

import asyncio
import logging
import time
from collections.abc import Sequence
from urllib.parse import quote, unquote

from tornado.web import RequestHandler, authenticated

from ...bridge.dead import DeadLetter, DeadLetters
from ...calls.error_text import one_line
from ..words import format_age
from .handler import PoolHandler, Refusal

logger = logging.getLogger(__name__)

MOST_LISTED = 100
_DONE = {"retry": "Sent again", "purge": "Purged"}


class DeadLettersPage(PoolHandler):
    """Its buttons need what Flower's own do: credentials, and no `--read-only`."""

    @authenticated
    async def get(self) -> None:
        total, letters = await self.from_redis(asyncio.to_thread(self._read))
        done = [
            f"{word}: {count}."
            for action, word in _DONE.items()
            if (count := self.get_argument(action, default=None, type=int)) is not None
        ]
        self.set_header("Cache-Control", "no-store")
        self.set_header("Content-Security-Policy", "frame-ancestors 'self'")
        rows = [_row(letter) for letter in letters]
        self.render("gpus-dead.html", total=total, rows=rows, done=done, locked=self._why_locked())

    @authenticated
    async def post(self) -> None:
        if locked := self._why_locked():
            raise Refusal(403, locked)
        if (action := self.get_body_argument("action", "")) not in _DONE:
            raise Refusal(400, "The `action` must be retry or purge.")
        ids = [unquote(each) for each in self.get_body_arguments("id")]
        count = await self.from_redis(asyncio.to_thread(self._act, action, ids))
        logger.info("%s: %d dead letters.", _DONE[action], count)
        self.redirect(f"{self.reverse_url('gpus-dead')}?{action}={count}", status=303)

    def check_xsrf_cookie(self) -> None:
        """Flower's check trusts a request that does not say where it is from, so the token is needed too."""
        super().check_xsrf_cookie()
        RequestHandler.check_xsrf_cookie(self)

    def _why_locked(self) -> str | None:
        options = self.application.options
        if options.read_only:
            return "Flower was started with `--read-only`, so use `gpuworkers dead` to retry or purge."
        if not (options.basic_auth or options.auth or self.unauthenticated_api):
            return "Retry and Purge need credentials. Start Flower with `--make-password`."
        return None

    def _read(self) -> tuple[int, list[DeadLetter]]:
        runtime = self.watch.runtime
        with runtime.connected() as broker:
            letters = DeadLetters(broker, runtime.payloads)
            return letters.count(), letters.all(MOST_LISTED)[::-1]

    def _act(self, action: str, ids: Sequence[str]) -> int:
        """Returns how many were still there."""
        runtime = self.watch.runtime
        with runtime.connected() as broker:
            letters = DeadLetters(broker, runtime.payloads)
            return sum(
                letters.retry(letter, runtime.app.backend) if action == "retry" else letters.purge(letter)
                for letter in filter(None, map(letters.get, ids))
            )


def _row(letter: DeadLetter) -> dict[str, str]:
    """The id is quoted, since a form does not bring every character back as it was."""
    texts = {"id": letter.id, "task": letter.task or "An unreadable message", "model": letter.model}
    texts |= {"reason": letter.reason.partition("\n")[0], "worker": letter.worker}
    shown = {name: one_line(text) for name, text in texts.items()}
    return shown | {"quoted": quote(letter.id, safe=""), "age": format_age(time.time() - letter.time)}
