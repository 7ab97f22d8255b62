"""Serves the metrics where there is no Flower to do it."""

from prometheus_client import CollectorRegistry, start_http_server

from ..errors import ConfigError, GpuWorkersError
from .metrics import PoolCollector
from .status import Observer

LOOPBACK = "127.0.0.1"


def parse_address(text: str) -> tuple[str, int]:
    """The host and port in "[HOST:]PORT"."""
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"--metrics: {text!r} is not [HOST:]PORT. Write it like 9808 or 0.0.0.0:9808.")
    return host.strip("[]") or LOOPBACK, int(port)


def serve_metrics(observer: Observer, host: str, port: int) -> str:
    """Start serving on a thread, and return the URL."""
    registry = CollectorRegistry()
    registry.register(PoolCollector(observer))
    shown = f"[{host}]" if ":" in host else host
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise GpuWorkersError(
            f"Cannot serve metrics on {shown}:{port}: {error.strerror}. Give --metrics another address."
        ) from None
    return f"http://{shown}:{server.server_port}/metrics"
