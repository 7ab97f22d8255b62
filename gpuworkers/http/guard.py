"""Who may call: whoever has the token, or with no token this machine's own programs."""

import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256

from starlette.types import Scope

from ..errors import ConfigError
from .errors import HttpError

TOKEN_VARIABLE = "GPUWORKERS_HTTP_TOKEN"
SHORTEST_TOKEN = 16

_CHALLENGE = {"WWW-Authenticate": "Bearer"}

Headers = Mapping[bytes, bytes]


class TokenGuard:
    """A browser never adds a bearer token by itself, so Host and Origin do not matter here."""

    def __init__(self, token: str) -> None:
        if len(token) < SHORTEST_TOKEN or not all("!" <= character <= "~" for character in token):
            raise ConfigError(
                f"The HTTP token must be {SHORTEST_TOKEN} or more ASCII characters, with no spaces. "
                "Make one with `openssl rand -hex 32`."
            )
        self._digest = sha256(token.encode()).digest()

    def __call__(self, scope: Scope, headers: Headers) -> None:
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        # Digests are compared, so that the time tells nothing of the token's length either.
        if (
            not hmac.compare_digest(sha256(given.strip()).digest(), self._digest)
            or scheme.lower() != b"bearer"
        ):
            message = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
            raise HttpError(401, message, headers=_CHALLENGE)


def loopback_guard(scope: Scope, headers: Headers) -> None:
    """Any web page can make its visitor's browser send to loopback, also under a name of the page's own."""
    address = (scope.get("server") or ("",))[0]
    if _is_loopback(address) is False or b"x-forwarded-for" in headers or b"forwarded" in headers:
        message = f"This server has no token, so it serves only its own machine. Set {TOKEN_VARIABLE} there."
        raise HttpError(401, message, headers=_CHALLENGE)
    host = headers.get(b"host", b"")
    if not _names_this_machine(host, address):
        raise HttpError(403, "This server has no token, so call it as localhost or 127.0.0.1.")
    origin = headers.get(b"origin")
    if origin is not None and origin.partition(b"://")[2] != host:
        raise HttpError(403, "This server has no token, so pages from other origins may not call it.")


@lru_cache(maxsize=64)
def _names_this_machine(host: bytes, address: str) -> bool:
    """`address` is a name only where there is no network, as under a test client."""
    text = host.decode("latin-1").lower()
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    return name in ("localhost", address) or bool(_is_loopback(name))


@lru_cache(maxsize=64)
def _is_loopback(text: str) -> bool | None:
    """None if it is not an IP address."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
