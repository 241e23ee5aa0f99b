"""Decoding as the host sees it: prompts padded to a few sizes, rows that end, and text that outgrows the context."""

import collections
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxgpt.generate.decoding import Decoder
from jaxgpt.generate.options import Options
from jaxgpt.generate.sampling import as_arrays
from jaxgpt.generate.text import Continuation
from jaxgpt.sharding import Tree, bucket, fetch, row_shards


def fill(
    rows: Sequence[Continuation],
    prompts: Sequence[Sequence[int]],
    decoder: Decoder,
    weights: Tree,
    options: Options,
    window: int,
) -> Iterator[None]:
    """Continues prompts of 1 to `context` ids until every row has ended, and yields after each chunk of tokens.

    A row that fills the `window`, or the context if its prompt is longer than that, goes on from its latest half.
    """
    context = decoder.model.config.context
    windows, streams = [list(prompt) for prompt in prompts], _streams(prompts, int(options.seed))
    limits = [window if len(prompt) <= window else context for prompt in prompts]

    def has_room(i: int) -> bool:
        return rows[i].finish_reason is None and len(windows[i]) <= limits[i]

    while any(row.finish_reason is None for row in rows):
        windows = [
            ids[-max(1, most // 2) :] if len(ids) > most else ids for ids, most in zip(windows, limits, strict=True)
        ]
        order = np.resize(range(len(rows)), len(rows) + -len(rows) % row_shards(decoder.mesh))  # to fit the mesh
        lengths_B = np.array([len(windows[i]) for i in order], np.int32)
        drawn_B = np.array([len(rows[i].tokens) for i in order], np.int32)
        tokens_BT = np.zeros((len(order), bucket(int(lengths_B.max()), max(limits))), np.int32)
        for padded, i in zip(tokens_BT, order, strict=True):
            padded[: len(windows[i])] = windows[i]
        slots = bucket(int((lengths_B - drawn_B).max()) + int(options.max_new_tokens), max(limits))
        carry = decoder.prefill(weights, tokens_BT, lengths_B, np.stack(streams)[order], drawn_B, slots)

        while any(map(has_room, range(len(rows)))):
            carry, new_BC = decoder.decode(weights, carry, as_arrays(options))
            for i, new in enumerate(fetch(new_BC).tolist()[: len(rows)]):
                for token in new:
                    if has_room(i):
                        rows[i].add(token)
                        windows[i].append(token)
            yield


def _streams(prompts: Sequence[Sequence[int]], seed: int) -> list[np.ndarray]:
    """A key from the seed and the prompt, so a row draws the same in any batch. Repeats of a prompt get new ones."""
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    streams = []
    for prompt in map(tuple, prompts):
        digest = hashlib.sha256(repr((seed, prompt, seen[prompt])).encode()).digest()
        streams.append(np.frombuffer(digest[:8], "<u4"))
        seen[prompt] += 1
    return streams
