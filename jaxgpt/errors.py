"""The error that a user can put right."""

import contextlib
import difflib
import importlib.util
import math
import shlex
import sys
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """A cause and a way out, in a line or two. The command line prints it with no traceback."""


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
    """Puts a file or a line before any mistake that the block finds."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def require_extra(extra: str, module: str, user: str) -> None:
    if not importlib.util.find_spec(module):
        command = shlex.join([sys.executable, "-m", "pip", "install", f"jaxgpt[{extra}]"])
        raise UserError(f"{user} needs jaxgpt's `{extra}` extra. Install it with:\n{command}")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `word`, or all of them if none is near."""
    names = list(known)
    if nearest := difflib.get_close_matches(word, names, n=1, cutoff=0.7):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}."


def summary(error: BaseException) -> str:
    """A library's error in one line."""
    return str(error).strip().partition("\n")[0].partition(" [source locations")[0][:300] or type(error).__name__


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def nearest_divisors(number: int, wish: int) -> str:
    """The divisors of `number` on either side of `wish`, as words."""
    below = [d for d in divisors(number) if d < wish][-1:]
    above = [d for d in divisors(number) if d > wish][:1]
    return " or ".join(map(str, below + above))
