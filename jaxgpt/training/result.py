"""What `train` returns."""

import dataclasses
import os
from pathlib import Path

import jax
import numpy as np

from jaxgpt.data.corpus import Corpus
from jaxgpt.data.tokens import SCORED
from jaxgpt.runs.metrics import read_metrics, series


@dataclasses.dataclass(frozen=True)
class Result:
    workdir: Path
    step: int
    loss: float | None  # the last that was logged
    val_loss: float | None  # if this step was evaluated
    peak_memory: int | None  # bytes on the first device, where it keeps count
    stopped_by: int | None  # the signal that ended the run before its last step, if one did
    opening: str  # the first words of the validation text: a prompt that suits the model
    question: list[int] | None  # if the text is of examples, those words are a whole prompt, and these its ids

    def __fspath__(self) -> str:
        """So that `load` and `export` take it for its folder."""
        return os.fspath(self.workdir)


def result_of(folder: Path, corpus: Corpus, length: int, step: int, stopped_by: int | None = None) -> Result:
    lines = read_metrics(folder)
    loss, val_loss = next(reversed(series(lines, "loss").values()), None), series(lines, "val_loss").get(step)
    side = corpus.val if len(corpus.val) else corpus.train
    answer = np.flatnonzero(side.marked(0, length) >= SCORED)
    ids = side.read(0, answer[0] if len(answer) else min(8, length // 2))
    peak_memory = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    opening = corpus.tokenizer.decode(ids).strip("\ufffd")
    return Result(folder, step, loss, val_loss, peak_memory, stopped_by, opening, ids.tolist() if len(answer) else None)
