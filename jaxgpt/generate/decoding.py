"""Decoding on the device: one prefill, then a `lax.scan` that carries the KV cache."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgpt.generate.sampling import Sampling, penalised, sample
from jaxgpt.model import Network
from jaxgpt.sharding import Tree, resize

CHUNK = 8  # tokens between two looks by the host


class Rows(NamedTuple):
    """What the scan carries."""

    tokens_BS: jax.Array  # each row's text so far, padded on the right
    lengths_B: jax.Array
    hidden_BD: jax.Array  # of each row's last token
    cache: Tree | None
    streams_B2: jax.Array  # each row's random key
    drawn_B: jax.Array  # how many tokens each row has drawn from it


@dataclasses.dataclass(frozen=True)
class Decoder:
    model: Network
    mesh: jax.sharding.AbstractMesh
    vocab: int  # ids from here on are never drawn
    use_cache: bool = True

    def read(self, weights: Tree, tokens_BT: jax.Array, lengths_B: jax.Array) -> tuple[jax.Array, Tree | None]:
        """The full pass: each row's last hidden state, and its cache. No real token sees the padding on its right."""
        hidden_BTD, cache, _ = self.model.apply({"params": weights}, tokens_BT)
        hidden_BD = jnp.take_along_axis(hidden_BTD, lengths_B[:, None, None] - 1, axis=1, mode="clip")[:, 0]
        return hidden_BD, cache if self.use_cache else None

    @functools.partial(jax.jit, static_argnames=("self", "slots"))
    def prefill(
        self, weights: Tree, tokens_BT: jax.Array, lengths_B: jax.Array, streams_B2: jax.Array, drawn_B: jax.Array,
        slots: int,
    ) -> Rows:  # fmt: skip
        with jax.sharding.use_abstract_mesh(self.mesh):
            hidden_BD, cache = self.read(weights, tokens_BT, lengths_B)
        cache = jax.tree.map(lambda entries: resize(entries, (*entries.shape[:-2], slots, entries.shape[-1])), cache)
        return Rows(resize(tokens_BT, (len(tokens_BT), slots)), lengths_B, hidden_BD, cache, streams_B2, drawn_B)

    @functools.partial(jax.jit, static_argnames="self", donate_argnames="rows")
    def decode(self, weights: Tree, rows: Rows, sampling: Sampling) -> tuple[Rows, jax.Array]:
        """CHUNK more tokens for each row, as [B, CHUNK]. Those that follow a token with no slot mean nothing."""

        def one_token(rows: Rows, _: None) -> tuple[Rows, jax.Array]:
            logits_BV = self.model.apply({"params": weights}, rows.hidden_BD, method="logits")[:, : self.vocab]
            logits_BV = penalised(logits_BV, rows.tokens_BS, rows.lengths_B, sampling.repetition_penalty)
            streams_B = jax.random.wrap_key_data(rows.streams_B2, impl="threefry2x32")
            new_B = sample(logits_BV, jax.vmap(jax.random.fold_in)(streams_B, rows.drawn_B), sampling)
            tokens_BS = rows.tokens_BS.at[jnp.arange(len(new_B)), rows.lengths_B].set(new_B, mode="drop")
            if self.use_cache:
                hidden_B1D, cache, _ = self.model.apply(
                    {"params": weights}, new_B[:, None], rows.lengths_B[:, None], cache=rows.cache
                )
                hidden_BD = hidden_B1D[:, 0]
            else:
                hidden_BD, cache = self.read(weights, tokens_BS, rows.lengths_B + 1)
            return Rows(tokens_BS, rows.lengths_B + 1, hidden_BD, cache, rows.streams_B2, rows.drawn_B + 1), new_B

        with jax.sharding.use_abstract_mesh(self.mesh):
            rows, new_CB = jax.lax.scan(one_token, rows, length=CHUNK)
        return rows, new_CB.T
