"""Batches. Each is a function of the tokens, the seed and the step, so the step is the only state to save."""

from collections.abc import Collection
from typing import Any, NamedTuple

import grain
import numpy as np

from jaxgpt.data.tokens import TokenStream

IGNORED = -1


class Batch(NamedTuple):
    tokens_BT: Any
    targets_BT: Any  # the next token of each, or a negative number where nothing is scored


def count_windows(stream: TokenStream, length: int) -> int:
    """Window k reads from token k × length on. The last may be short, so that every target is in exactly one."""
    return -(-(len(stream) - 1) // length)


def _batch(spans: dict[int, np.ndarray], rows: int, length: int) -> Batch:
    batch = Batch(np.zeros((rows, length), np.int32), np.full((rows, length), IGNORED, np.int32))
    for row, ids in spans.items():
        batch.tokens_BT[row, : len(ids) - 1] = ids[:-1]
        batch.targets_BT[row, : len(ids) - 1] = ids[1:]
    return batch


def training_batches(
    stream: TokenStream, rows: int, length: int, seed: int, steps: int, only: Collection[int] | None = None
) -> grain.MapDataset:
    """Item n is the batch of update n + 1. Each epoch visits every window once, in a new order.

    With `only`, the other rows are left empty for other hosts to read.
    """
    # Grain adds the epoch to the seed, so near seeds would share their orders if they were not spread first.
    spread = int(np.random.SeedSequence(seed).generate_state(1)[0])
    order = grain.MapDataset.range(count_windows(stream, length)).shuffle(seed=spread).repeat()

    def batch(step: int) -> Batch:
        starts = {row: order[step * rows + row] * length for row in only or range(rows)}
        return _batch({row: stream.read(start, length + 1) for row, start in starts.items()}, rows, length)

    return grain.MapDataset.range(steps).map(batch)


def validation_batches(
    stream: TokenStream, rows: int, length: int, most: int, only: Collection[int] | None = None
) -> grain.MapDataset:
    """Batches that score every target, or `most` of them in windows spread evenly over the stream."""
    most = min(most, len(stream) - 1)
    available, wanted = count_windows(stream, length), -(-most // length)

    def batch(first: int) -> Batch:
        spans = {
            row: stream.read(k * available // wanted * length, min(length, most - k * length) + 1)
            for row in only or range(rows)
            if (k := first + row) < wanted
        }
        return _batch(spans, rows, length)

    return grain.MapDataset.range(0, wanted, rows).map(batch)


def prefetched(batches: grain.MapDataset) -> grain.DatasetIterator:
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
