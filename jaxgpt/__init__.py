"""jaxgpt: from a pile of text to a working GPT. `train` makes a run folder and `load` opens any model."""

from typing import Any

__all__ = ["UserError", "export", "load", "train"]

_HOMES = {"UserError": "jaxgpt.errors", "export": "jaxgpt.api", "load": "jaxgpt.api", "train": "jaxgpt.training.run"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `jaxgpt --help` does not wait for JAX.
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxgpt' has no attribute {name!r}")
    return getattr(__import__(_HOMES[name], fromlist=[name]), name)
