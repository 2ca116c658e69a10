"""A blocking WebSocket whose reads and writes all happen on one background thread.

The threaded client of `websockets` reads on one thread while it writes on another. OpenSSL does not allow that, and
over TLS a connection then sometimes hangs, whatever its timeout.
"""

import asyncio
import functools
import os
import ssl
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from websockets.asyncio.client import connect

T = TypeVar("T")


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """Each process has its own, since a fork does not copy the thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="vouchrl-websockets", daemon=True).start()
    return loop


class WebSocket:
    """An open connection. `options` are those of `websockets.asyncio.client.connect`, and so are the errors."""

    def __init__(self, url: str, **options: Any) -> None:
        self._loop = _loop_of(os.getpid())
        if url.startswith("wss:"):  # loading the certificates on the loop would hold up every other connection
            options["ssl"] = ssl.create_default_context()
        self._connection = self._wait(lambda: connect(url, **options))

    def send(self, text: str, timeout: float) -> None:
        self._wait(lambda: self._connection.send(text), timeout)

    def recv(self, timeout: float) -> str | bytes:
        return self._wait(self._connection.recv, timeout)

    def close(self, timeout: float) -> None:
        try:
            self._wait(self._connection.close, timeout)
        except TimeoutError:  # the library's own timeout does not cover a server that has stopped reading
            self._loop.call_soon_threadsafe(self._connection.transport.abort)

    def _wait(self, start: Callable[[], Awaitable[T]], timeout: float | None = None) -> T:
        async def run() -> T:
            async with asyncio.timeout(timeout):
                return await start()

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # an interrupt leaves it running
