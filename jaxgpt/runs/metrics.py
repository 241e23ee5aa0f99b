"""`metrics.jsonl`, and the same numbers as TensorBoard events."""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxgpt import hosts
from jaxgpt.console import log
from jaxgpt.errors import UserError, summary
from jaxgpt.files import json_text, write_whole
from jaxgpt.remote import is_remote
from jaxgpt.runs.folder import METRICS

Line = dict[str, Any]

SYNC_SECONDS = 60


def read_metrics(folder: Path) -> list[Line]:
    path = folder / METRICS
    # What follows the last newline is nothing, or a line torn by a crash.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [line | {"step": int(line["step"])} for line in map(json.loads, filter(bytes.strip, lines))]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} has a line that is not JSON with a step ({error}). Mend or remove it.") from None


def series(lines: Iterable[Line], name: str) -> dict[int, float]:
    """One quantity by step."""
    return {line["step"]: line[name] for line in lines if name in line}


def best_step(val_losses: dict[int, float], steps: Iterable[int]) -> int | None:
    """Of these steps, the one with the lowest validation loss."""
    return min((step for step in steps if step in val_losses), key=val_losses.__getitem__, default=None)


@contextlib.contextmanager
def _unless_loaded(module: str) -> Iterator[None]:
    """Hides a module that a library would spend over a second importing, only to see whether it is there."""
    is_hidden = sys.modules.setdefault(module, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[module]


class MetricsWriter:
    """Goes on after `step`. Lines from later steps belong to work that was lost, and are dropped.

    Only the first host writes. Objects cannot be appended to, so for a remote folder it writes to a local one,
    and copies that over now and then.
    """

    def __init__(self, folder: Path, step: int, send: Callable[[Line], None] = lambda line: None) -> None:
        self._send = send
        kept = [line for line in read_metrics(folder) if line["step"] <= step]
        self.val_losses = series(kept, "val_loss")
        self._resources, self._writes = contextlib.ExitStack(), hosts.is_first()
        if not self._writes:
            return
        # Slow, and only training needs it. Its SummaryWriter has a thread that dies on a full disk, and then blocks us.
        with _unless_loaded("torch"):
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event

        self._folder = self._local = folder
        if is_remote(folder):
            self._local = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        write_whole(self._local / METRICS, "".join(json_text(line) + "\n" for line in kept))
        self._file = self._resources.enter_context(open(self._local / METRICS, "a", buffering=1, encoding="utf-8"))  # noqa: SIM115
        # An absolute path, since tensorboardX takes what stands before a colon for a cloud's name.
        self._events = EventsWriter(str(self._local.absolute() / "events"))
        self._event = Event
        self._events.write_event(Event(step=step + 1, session_log={"status": "START"}))  # hides the later steps
        self._resources.callback(self.sync)
        self._resources.callback(self._events.close)
        self._synced = time.monotonic()

    def write(self, line: Line) -> None:
        self.val_losses |= series([line], "val_loss")
        if not self._writes:
            return
        self._file.write(json_text(line) + "\n")
        self._send(line)
        # Of a list, such as the experts' loads, the largest.
        values = [
            {"tag": k, "simple_value": max(v) if isinstance(v, list) else v} for k, v in line.items() if k != "step"
        ]
        self._events.write_event(self._event(wall_time=time.time(), step=line["step"], summary={"value": values}))
        self._events.flush()
        if time.monotonic() > self._synced + SYNC_SECONDS:
            try:
                self.sync()
            except Exception as error:  # the clients have many kinds, and a short outage should not end a run
                log(f"The metrics could not be written for now: {summary(error)}", "yellow")

    def sync(self) -> None:
        """Called before a save, so that a checkpoint never outlives the lines that lead up to it."""
        if self._writes:
            self._synced = time.monotonic()
            os.fsync(self._file.fileno())
            for file in self._local.iterdir() if self._local is not self._folder else []:
                (self._folder / file.name).write_bytes(file.read_bytes())

    def close(self) -> None:
        self._resources.close()
