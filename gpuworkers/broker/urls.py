"""Refuses a URL that would be misread, since the libraries' own errors quote a part of its password."""

import re
from urllib.parse import urlsplit

from ..errors import ConfigError

_WITH_PASSWORD = re.compile(r"((?:redis|amqp|pyamqp|sentinel)s?)://[^:/@]*:.*@", re.DOTALL)


def check_url(urls: object) -> None:
    """It takes whatever Celery's settings do: a URL, several joined by `;`, a list, a class or None."""
    for url in urls if isinstance(urls, list | tuple) else [urls]:
        for each in re.split(r";(?=[\w+]+://)", url) if isinstance(url, str) else ():
            if (found := _WITH_PASSWORD.match(each)) and not _is_read_whole(each):
                raise ConfigError(
                    f"The password in the {found[1]}:// URL has a character that ends a part of a URL, or "
                    "its port is no number. In a password, write / as %2F, # as %23, ? as %3F, [ as %5B "
                    "and ] as %5D."
                )


def _is_read_whole(url: str) -> bool:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return False
    # With a password such as `12/ab`, the user is taken for the host, `12` for its port, and the rest for a
    # path. Only the name of one of RabbitMQ's virtual hosts may rightly put an `@` there.
    is_virtual_host = "amqp" in parts.scheme and "@" in parts.netloc
    has_host = bool(parts.hostname) or "@" in parts.netloc
    return has_host and "@" not in parts.fragment and ("@" not in parts.path or is_virtual_host)
