"""What jaxgpt keeps between runs to save time. All of it may be deleted."""

import os
from pathlib import Path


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
