"""The learned models before the transformer, which see a fixed number of tokens: the bigram and Bengio's MLP."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgpt import config
from jaxgpt.model.base import Linear, make_context, write_slots
from jaxgpt.model.network import Headed, Network, network
from jaxgpt.model.weights import normal, weight
from jaxgpt.sharding import Spec, Tree, look_up


def latest_tokens(
    count: int, tokens_BT: jax.Array, positions_BT: jax.Array | None = None, segments_BT: jax.Array | None = None,
    cache: Tree | None = None, *, dropout_keys_B: jax.Array | None = None,
) -> tuple[jax.Array, Tree]:  # fmt: skip
    """[B, T, count]: the ids that end at each token, with -1 before its segment's start. The cache holds ids."""
    positions_BT = make_context(tokens_BT, positions_BT, segments_BT, dropout_keys_B).positions_BT
    seen_BS1 = write_slots(cache, tokens_BT[..., None], positions_BT)
    back = jnp.arange(count)[::-1]
    slots_BTN = (jnp.arange(tokens_BT.shape[1])[None] if cache is None else positions_BT)[..., None] - back
    rows = jnp.arange(len(tokens_BT))[:, None, None]
    exists_BTN = slots_BTN >= 0
    if cache is None and segments_BT is not None:
        exists_BTN &= segments_BT[rows, slots_BTN] == segments_BT[..., None]
    return jnp.where(exists_BTN, seen_BS1[rows, slots_BTN, 0], -1), seen_BS1


@network.register(config.Bigram)
class Bigram(Network):
    """Its hidden state is the token itself, so it needs no cache."""

    def setup(self) -> None:
        size = self.config.vocab_size
        self.table_VV = weight(self, "tokens", Spec((size, size), (None, "vocab"), role="table"))

    def __call__(self, tokens_BT: jax.Array, *_: Tree, **__: Tree) -> tuple[jax.Array, list, dict]:
        return tokens_BT[..., None], [], {}

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.table_VV[hidden[..., 0]][..., : self.config.vocab_size].astype(jnp.float32)


@network.register(config.BengioMlp)
class BengioMlp(Headed):
    def setup(self) -> None:
        config, size = self.config, self.config.vocab_size
        self.tokens_VD = weight(self, "tokens", Spec((size, config.width), ("vocab", "width"), normal(1.0), "table"))
        self.head_VD = weight(self, "head", Spec((size, config.hidden), ("vocab", "width"), normal(0.02), "table"))

    @nn.compact
    def __call__(self, *inputs: Tree, **named: Tree) -> tuple[jax.Array, Tree, dict]:
        ids_BTN, cache = latest_tokens(self.config.window, *inputs, **named)
        self.show("ids in each window", ids_BTN)
        x_BTND = jnp.where(ids_BTN[..., None] >= 0, look_up(self.tokens_VD, ids_BTN, "vocab"), 0)
        joined = self.show("joined embeddings", x_BTND.reshape(*ids_BTN.shape[:2], -1).astype(self.kernels.dtype))
        layer = Linear(self.config.hidden, (None, "width"), 1 / math.sqrt(joined.shape[-1]), bias=True, name="mlp")
        return self.show("hidden layer", jnp.tanh(layer(joined))), cache, {}
