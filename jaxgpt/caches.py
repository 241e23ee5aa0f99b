"""What jaxgpt keeps between runs to save time. All of it may be deleted."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

WORTH_KEEPING = 1.0  # seconds of work


def cache_folder(name: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxgpt"
    return Path(os.environ.get("JAXGPT_CACHE") or shared).expanduser().absolute() / name


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has given it a folder already."""
    import jax  # preparing data needs the folders, and not JAX

    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            (folder := cache_folder("compiled")).mkdir(parents=True, exist_ok=True)
        except OSError:  # a read-only home costs time, and nothing else
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # Start-up is many short compiles, and JAX skips those under a second by default.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def digest_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def remembered(key: str, work: Callable[[], str]) -> str:
    """The result of `work`, which is kept under `key` if it took long."""
    path, began = cache_folder("results") / key, time.monotonic()
    with contextlib.suppress(OSError):
        return path.read_text("utf-8")
    result = work()
    if time.monotonic() > began + WORTH_KEEPING:
        with contextlib.suppress(OSError):  # a read-only home costs time, and nothing else
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := path.with_suffix(f".{os.getpid()}")).write_text(result, "utf-8")
            draft.replace(path)
    return result
