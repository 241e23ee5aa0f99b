"""Decoding as the host sees it: prompts padded to a few sizes, rows that end, and text that outgrows the context."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from jaxgpt.generate.decoding import Decoder
from jaxgpt.generate.sampling import Sampling
from jaxgpt.sharding import Tree

SMALLEST_BUCKET = 32


@dataclasses.dataclass
class Continuation:
    window: list[int]  # what the model reads
    stream: np.ndarray
    tokens: list[int] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None


def bucket(length: int, context: int) -> int:
    """The next power of two, so that few lengths are ever compiled."""
    return min(max(SMALLEST_BUCKET, 1 << (length - 1).bit_length()), context)


def continue_prompts(
    decoder: Decoder,
    weights: Tree,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling,
    seed: int,
    end_of_text: int,
) -> list[Continuation]:
    """Continues prompts of 1 to `context` ids. A row that fills the context goes on from its latest half."""
    context = decoder.model.config.context
    rows = [Continuation(list(prompt), key) for prompt, key in zip(prompts, _streams(prompts, seed), strict=True)]

    def is_open(row: Continuation) -> bool:
        if row.finish_reason is None and len(row.tokens) >= max_new_tokens:
            row.finish_reason = "length"
        return row.finish_reason is None

    def has_room(row: Continuation) -> bool:
        return is_open(row) and len(row.window) <= context

    while any(map(is_open, rows)):
        for row in rows:
            if len(row.window) > context:
                row.window = row.window[-max(1, context // 2) :]
        lengths_B = np.array([len(row.window) for row in rows], np.int32)
        drawn_B = np.array([len(row.tokens) for row in rows], np.int32)
        tokens_BT = np.zeros((len(rows), bucket(int(lengths_B.max()), context)), np.int32)
        for padded, row in zip(tokens_BT, rows, strict=True):
            padded[: len(row.window)] = row.window
        slots = bucket(max(len(row.window) + max_new_tokens - len(row.tokens) for row in rows), context)
        carry = decoder.prefill(weights, tokens_BT, lengths_B, np.stack([row.stream for row in rows]), drawn_B, slots)

        while any(map(has_room, rows)):
            carry, new_BC = decoder.decode(weights, carry, sampling)
            for row, new in zip(rows, new_BC.tolist(), strict=True):
                for token in new:
                    if not has_room(row):
                        break
                    if token == end_of_text:
                        row.finish_reason = "stop"
                    else:
                        row.tokens.append(token)
                        row.window.append(token)
    return rows


def _streams(prompts: Sequence[Sequence[int]], seed: int) -> list[np.ndarray]:
    """A key from the seed and the prompt, so a row draws the same in any batch. Repeats of a prompt get new ones."""
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    streams = []
    for prompt in map(tuple, prompts):
        digest = hashlib.sha256(repr((seed, prompt, seen[prompt])).encode()).digest()
        streams.append(np.frombuffer(digest[:8], "<u4"))
        seen[prompt] += 1
    return streams
