"""Which tokens are held out for validation.

A document's side follows from a hash of its text, so copies fall together and adding files moves nothing. A long
document gives its end instead. Only if that misses the wanted size by far, or passes the limit, is the line moved.
"""

import numpy as np

DEFAULT_FRACTION = 0.1
DEFAULT_LIMIT = 10_000_000  # tokens
LONG = 500_000  # characters
FEW = 100  # examples


def share_held_out(tokens: int, fraction: float | None) -> int:
    return round(min(tokens * DEFAULT_FRACTION, DEFAULT_LIMIT) if fraction is None else tokens * fraction)


def examples_held_out(tokens: np.ndarray, ranks: np.ndarray, fraction: float | None) -> np.ndarray:
    """An example is never cut. Of a few, each is there to be learned, so none is held out unless that is asked for."""
    fraction = 0.0 if fraction is None and len(tokens) < FEW else fraction
    return tokens * (held_out(tokens, np.zeros_like(tokens), ranks, fraction) > 0)


def held_out(tokens: np.ndarray, characters: np.ndarray, ranks: np.ndarray, fraction: float | None) -> np.ndarray:
    """How many tokens at the end of each document are held out. `ranks` are the hashes, spread over [0, 1)."""
    wanted = share_held_out(tokens.sum(), fraction)
    fraction, limit = (DEFAULT_FRACTION, DEFAULT_LIMIT) if fraction is None else (fraction, np.inf)
    held = np.where(characters >= LONG, np.round(tokens * fraction), tokens * (ranks < fraction)).astype(np.int64)
    total, share = tokens.sum(), tokens.sum() * fraction
    if not wanted / 3 <= held.sum() <= 2 * share or total - held.sum() < (total - share) / 3:
        return _lowest(tokens, ranks, wanted)
    return _lowest(held, ranks, int(limit)) if held.sum() > limit else held


def _lowest(available: np.ndarray, ranks: np.ndarray, budget: int) -> np.ndarray:
    """Takes from documents in the order of their ranks until the budget is spent. Copies give equally."""
    _, text, copies = np.unique(ranks, return_inverse=True, return_counts=True)
    per_text = np.bincount(text, available).astype(np.int64)
    left = budget - (np.cumsum(per_text) - per_text)
    return np.clip(-(-left // copies)[text], 0, available)
