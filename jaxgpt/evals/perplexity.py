"""Perplexity. A document is tokenised once, nothing is put before it, and every token but its first is scored once."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxgpt.console import counting
from jaxgpt.data.prepare import texts
from jaxgpt.data.readers import find_files, read_documents
from jaxgpt.data.tokens import is_prepared, open_prepared
from jaxgpt.errors import UserError
from jaxgpt.evals.scoring import Request, Scorer
from jaxgpt.tokenizer import Tokenizer, read_tokenizer

BLOCK = 2**16


def windows(blocks: Iterable[np.ndarray], length: int, stride: int) -> Iterator[Request]:
    """Window k reads `length` tokens from k × stride on, and scores the targets that no window before it did."""
    held, known = np.zeros(0, np.int32), 1  # how many of those held need no scoring
    for block in blocks:
        held = np.concatenate([held, block.astype(np.int32)])
        while len(held) > length:
            yield Request(held[: length + 1].copy(), length + 1 - known)
            held, known = held[stride:], length + 1 - stride
    if len(held) > known:
        yield Request(held, len(held) - known)


@dataclasses.dataclass
class Perplexity:
    """Making one checks the options and reads the data through, so that no mistake waits for the model."""

    data: str
    tokenizer: Tokenizer
    context: int
    field: str = "text"
    split: str | None = None
    length: int | None = None
    stride: int | None = None
    limit: int | None = None  # of windows

    def __post_init__(self) -> None:
        self._length = self.context if self.length is None else self.length
        self._stride = self._length if self.stride is None else self.stride
        if not 1 <= self._length <= self.context:
            raise UserError(f"length cannot be {self._length}. Give 1 to the model's context, {self.context:,}.")
        if not 1 <= self._stride <= self._length:
            raise UserError(f"stride cannot be {self._stride}. Give 1 to the window's length, {self._length:,}.")
        self._sizes = np.array([len(token) for token in self.tokenizer.tokens])
        self._documents: Iterator[Iterator[np.ndarray]]
        if is_prepared(folder := Path(self.data).expanduser()):
            self._open_side(folder)
        elif self.split:
            raise UserError(f"{self.data} is not a prepared folder, so it has no sides: it is scored whole.")
        else:
            files = find_files(self.data)
            self._total = sum(map(self._checked_size, files))
            self._documents = (self.tokenizer.encode_blocks(d) for f in files for d in read_documents(f, self.field))
        self._requests: Iterator[Request] = (
            request for blocks in self._documents for request in windows(blocks, self._length, self._stride)
        )
        if (first := next(self._requests, None)) is None:
            raise UserError(f"{self.data} has nothing to score: that takes a document of two tokens or more.")
        self._requests = itertools.islice(itertools.chain([first], self._requests), self.limit)

    def _checked_size(self, file: Path) -> int:
        size, used = 0, set[str]()
        for block in texts([file], self.field):
            size += len(block.encode())
            used.update(block)
        try:
            self.tokenizer.encode("".join(sorted(used)))
        except UserError as error:
            raise UserError(f"{file}: {error}") from None
        return size

    def _open_side(self, folder: Path) -> None:
        """A side is one stream with its end-of-text marks, as training's validation reads it."""
        if self.split not in (None, "val", "train"):
            raise UserError(f"split cannot be {self.split!r}. Choose val or train.")
        prepared, theirs = open_prepared(folder), read_tokenizer(folder)
        if theirs.tokens != self.tokenizer.tokens:
            raise UserError(
                f"{folder} was prepared with the tokenizer {theirs.name}, whose ids are not those of the model's "
                f"({self.tokenizer.name}). Give the text itself."
            )
        side = prepared.train if self.split == "train" else prepared.val
        if len(side) < 2:
            raise UserError(f"The {self.split or 'val'} side of {folder} is empty. Choose the other with --split.")
        self._total = round(len(side) * self._sizes[side.read(0, BLOCK)].mean())
        self._documents = iter([(side.read(at, BLOCK) for at in range(0, len(side), BLOCK))])

    def run(self, scorer: Scorer) -> dict[str, float]:
        scorer, tokens, size = dataclasses.replace(scorer, greedy=False), 0, 0
        with counting("Scoring", self.limit or self._total) as advance:

            def done(request: Request) -> None:
                nonlocal tokens, size
                new = int(self._sizes[request.ids[-request.scored :]].sum())
                tokens, size = tokens + request.scored, size + new
                advance(1 if self.limit else new)

            nats = -sum(score.log_probability for score in scorer.scores(self._requests, done))
        loss, bits_per_byte = nats / tokens, nats / math.log(2) / max(size, 1)
        return {"tokens": tokens, "loss": loss, "perplexity": exponential(loss), "bits_per_byte": bits_per_byte}


def exponential(loss: float) -> float:
    return math.exp(loss) if loss < 709 else math.inf
