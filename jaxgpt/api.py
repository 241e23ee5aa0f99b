"""`load`, and the object that it returns."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxgpt.caches import keep_compiled_programs
from jaxgpt.errors import UserError
from jaxgpt.generate.decoding import Decoder
from jaxgpt.generate.loop import bucket, continue_prompts
from jaxgpt.generate.sampling import checked_sampling
from jaxgpt.loading import load_model
from jaxgpt.model import Transformer
from jaxgpt.sharding import Tree
from jaxgpt.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str  # the continuation alone
    tokens: list[int]
    finish_reason: str  # "length", or "stop" at end-of-text


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    model: Transformer
    weights: Tree
    tokenizer: Tokenizer
    step: int  # of the checkpoint

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        max_new_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        cache: bool = True,
    ) -> list[Completion]:
        """One completion for each prompt. An empty prompt starts a new document."""
        sampling = checked_sampling(temperature, top_k, top_p)
        if max_new_tokens < 0:
            raise UserError(f"max_new_tokens cannot be {max_new_tokens}. Give 0 or more.")
        end = self.tokenizer.end_of_text
        ids = [
            self.tokenizer.encode(text).tolist() or [end]
            for text in ([prompts] if isinstance(prompts, str) else prompts)
        ]
        self._check_length(max(map(len, ids), default=0))
        decoder = Decoder(self.model, self.tokenizer.size, cache)
        rows = continue_prompts(decoder, self.weights, ids, max_new_tokens, sampling, seed, end)
        return [Completion(self.tokenizer.decode(row.tokens), row.tokens, str(row.finish_reason)) for row in rows]

    def logits(self, tokens: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
        """Float32 [batch, time, vocabulary], for rows of ids of one length."""
        config = self.model.config
        if len({np.shape(row) for row in tokens}) != 1 or (ids_BT := np.asarray(tokens)).ndim != 2 or not ids_BT.size:
            raise UserError("logits takes rows of ids, all of one length, such as [[15496, 995]].")
        if ids_BT.dtype.kind not in "iu" or ids_BT.min() < 0 or ids_BT.max() >= config.vocab_size:
            raise UserError(f"Ids must be whole numbers from 0 to {config.vocab_size - 1}.")
        length = ids_BT.shape[1]
        self._check_length(length)
        padded_BT = np.pad(ids_BT.astype(np.int32), [(0, 0), (0, bucket(length, config.context) - length)])
        return np.asarray(_logits(self.model, self.weights, padded_BT))[:, :length]

    def _check_length(self, length: int) -> None:
        if length > (context := self.model.config.context):
            raise UserError(f"A prompt has {length:,} tokens, past the model's context of {context:,}. Shorten it.")


@functools.partial(jax.jit, static_argnums=0)
def _logits(model: Transformer, weights: Tree, tokens_BT: jax.Array) -> jax.Array:
    hidden_BTD, _, _ = model.apply({"params": weights}, tokens_BT)
    return model.apply({"params": weights}, hidden_BTD, method="logits")


def load(model: str | os.PathLike, *, checkpoint: str | int = "latest", dtype: str | None = None) -> LanguageModel:
    """Opens a run folder. `checkpoint` is "latest", "best" or a step; `dtype` is "float32" or "bfloat16"."""
    keep_compiled_programs()
    return LanguageModel(*load_model(Path(model).expanduser(), checkpoint, dtype))
