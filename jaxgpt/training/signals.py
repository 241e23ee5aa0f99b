"""Turns Ctrl-C and SIGTERM into a request that the loop answers between steps."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class Stop:
    signal: int | None = None


@contextlib.contextmanager
def stop_requests() -> Iterator[Stop]:
    """A second Ctrl-C does not wait. A second SIGTERM does, since schedulers and wrappers often send two."""
    stop = Stop()

    def note(number: int, frame: Any) -> None:
        if stop.signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
