"""How the engine's thread wakes the asyncio tasks that wait for requests."""

import asyncio
import contextlib
import threading
from collections.abc import Iterable, Iterator


class _Held(threading.local):
    events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] | None = None


_held = _Held()


def _set_soon(loop: asyncio.AbstractEventLoop, events: Iterable[asyncio.Event]) -> None:
    def set_all() -> None:
        for event in events:
            event.set()

    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
        loop.call_soon_threadsafe(set_all)


@contextlib.contextmanager
def waking_once() -> Iterator[None]:
    """Each loop hears at the end of all that is set inside: a wake-up is a system call, which gives up the GIL."""
    events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
    _held.events = events
    try:
        yield
    finally:
        _held.events = None
        for loop, own in events.items():
            _set_soon(loop, own)


class LoopEvent:
    """A task of the running loop waits for it, and any thread may set it."""

    def __init__(self) -> None:
        self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()

    def set(self) -> None:
        if _held.events is None:
            _set_soon(self._loop, [self._event])
        else:
            _held.events.setdefault(self._loop, []).append(self._event)

    async def wait(self) -> None:
        """Clears it too."""
        await self._event.wait()
        self._event.clear()
