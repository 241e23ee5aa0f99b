"""Text for people: logs and progress go to standard error, and nobody's text can steer the terminal."""

import contextlib
import re
import textwrap
import time
from collections.abc import Callable, Iterator

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with every control character but tab and newline written as an escape."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def log(message: str, style: str | None = None, indent: int = 0) -> None:
    """In a terminal, long lines break between words and go on at `indent`. A path or a flag is never broken."""
    lines = printable(message).split("\n")
    if console.is_terminal:
        wrapper = textwrap.TextWrapper(console.width, "", " " * indent, break_long_words=False, break_on_hyphens=False)
        lines = list(map(wrapper.fill, lines))
    console.print("\n".join(lines), style=style, soft_wrap=True)


@contextlib.contextmanager
def counting(label: str, total: float, *, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Gives a function that moves a progress bar on. When piped, a line is logged every half minute instead."""
    from rich.progress import Progress

    bar = Progress(console=console, transient=True)
    task, logged = bar.add_task(label, total=total), time.monotonic()

    def advance(amount: float) -> None:
        nonlocal logged
        bar.advance(task, amount)
        if shown and not console.is_interactive and time.monotonic() > logged + 30:
            log(f"{label}: {bar.tasks[0].percentage:.0f}%")
            logged = time.monotonic()

    with bar if shown and console.is_interactive else contextlib.nullcontext():
        yield advance


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s"


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{ending}"
