"""For tests of `gpuworkers serve`."""

import json
import re
from typing import Any, NamedTuple

from .waiting import PATIENCE_SECONDS, until


class Event(NamedTuple):
    kind: str
    id: str
    data: Any


def port_of(process):
    """Wait for a server that was started on port 0 to say where it listens."""

    def said():
        assert process.popen.poll() is None, process.output
        return re.search(r"Serving at http://127\.0\.0\.1:(\d+),", process.output)

    return int(until(said, 4 * PATIENCE_SECONDS)[1])


def events_of(response):
    assert response.headers["Content-Type"] == "text/event-stream", response.read()
    fields = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        if line:
            fields[name] = value
        elif "data" in fields:
            yield Event(fields.get("event", "message"), fields["id"], json.loads(fields["data"]))
            fields = {}
