"""A proxy on loopback that delays what passes each way, and does not limit how much does."""

import asyncio
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from .redis_server import LOOPBACK, free_port, is_listening
from .rig import Rig
from .waiting import until


def behind_slow_link(rig: Rig, url: str, round_trip: float) -> str:
    """Another URL for that Redis database, which is `round_trip` seconds away."""
    port, near = free_port(), urlsplit(url)
    rig.spawn("link", [sys.executable, "-m", __name__, str(port), str(near.port), str(round_trip / 2)])
    until(lambda: is_listening(port), "the slow link to open")
    return near._replace(netloc=f"{LOOPBACK}:{port}").geturl()


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    clock = asyncio.get_running_loop().time
    on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def read() -> None:
        with suppress(OSError):
            while data := await source.read(1 << 20):
                on_the_way.put_nowait((clock() + delay, data))
        on_the_way.put_nowait((clock() + delay, b""))

    async def deliver() -> None:
        while True:
            due, data = await on_the_way.get()
            await asyncio.sleep(due - clock())
            if not data:
                return sink.close()
            sink.write(data)

    await asyncio.gather(read(), deliver())


async def _serve(port: int, target: int, delay: float) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, target)
        await asyncio.gather(_carry(reader, far_writer, delay), _carry(far_reader, writer, delay))

    await (await asyncio.start_server(join, LOOPBACK, port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
