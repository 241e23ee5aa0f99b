"""The decoder-only transformer, and its one forward pass.

Axes: B rows, T queries, S key slots, D width, K key heads, G queries per key head, H head size, F hidden,
V vocabulary, N heads, or the tokens of all rows.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgpt.config import Model
from jaxgpt.kernels import Kernels
from jaxgpt.kernels.loss import LOSSES
from jaxgpt.kernels.products import product
from jaxgpt.model.base import Context, dropout, layer
from jaxgpt.model.weights import normal, weight
from jaxgpt.sharding import Spec, Tree, look_up


class Block(nn.Module):
    config: Model
    kernels: Kernels

    @nn.compact
    def __call__(self, x_BTD: jax.Array, context: Context, cache: Tree | None) -> tuple[jax.Array, Tree]:
        config, kernels = self.config, self.kernels

        y_BTD = layer(config.norm, config, kernels, name="attention_norm")(x_BTD)
        y_BTD, cache = layer(config.attention, config, kernels, name="attention")(y_BTD, context, cache)
        x_BTD += dropout(y_BTD, config.dropout, context, (*self.path, "after_attention"))

        y_BTD = layer(config.norm, config, kernels, name="mlp_norm")(x_BTD)
        y_BTD = layer(config.mlp, config, kernels, name="mlp")(y_BTD)
        x_BTD += dropout(y_BTD, config.dropout, context, (*self.path, "after_mlp"))
        return x_BTD, cache


class Transformer(nn.Module):
    config: Model
    kernels: Kernels = Kernels()

    def setup(self) -> None:
        config = self.config
        table = Spec((config.vocab_size, config.width), ("vocab", "width"), normal(config.init_std), "table")
        self.tokens_VD = weight(self, "tokens", table)
        self.head_VD = self.tokens_VD if config.tied else weight(self, "head", table)

    @nn.compact
    def __call__(
        self,
        tokens_BT: jax.Array,
        positions_BT: jax.Array | None = None,
        segments_BT: jax.Array | None = None,
        cache: list[Tree] | None = None,
        *,
        dropout_keys_B: jax.Array | None = None,
    ) -> tuple[jax.Array, list[Tree], dict[str, jax.Array]]:
        """Returns hidden states, each layer's cache, and side results by name, of which a dense model has none.

        With no cache, attention is causal within a segment, and the cache returned holds these T tokens.
        With one, a token's slot is its position, and a query sees the slots up to its own.
        Positions default to 0, 1, 2 and so on.
        """
        config = self.config.resolved()
        if positions_BT is None:
            positions_BT = jnp.broadcast_to(jnp.arange(tokens_BT.shape[1]), tokens_BT.shape)
        context = Context(positions_BT, segments_BT, dropout_keys_B)
        x_BTD = look_up(self.tokens_VD, tokens_BT, "vocab")
        x_BTD = layer(config.positions, config, self.kernels, name="positions")(x_BTD, positions_BT)
        x_BTD = dropout(x_BTD.astype(self.kernels.dtype), config.dropout, context, ("embedding",))
        caches = list(cache or [None] * config.layers)
        for i in range(config.layers):
            x_BTD, caches[i] = Block(config, self.kernels, name=f"block_{i}")(x_BTD, context, caches[i])
        final_norm = layer(config.norm, config, self.kernels, name="final_norm")
        return final_norm(x_BTD), caches, {}

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Float32 scores for the next token, with no padded ids. `hidden` is [..., D]."""
        return product("...D,VD->...V", hidden, self.head_VD, jnp.float32)[..., : self.config.vocab_size]

    def losses(self, hidden_BTD: jax.Array, targets_BT: jax.Array) -> jax.Array:
        """Each target's cross-entropy in nats, and 0 where the target is negative."""
        hidden_ND = hidden_BTD.reshape(-1, self.config.width)
        losses_N = LOSSES[self.kernels.loss](hidden_ND, self.head_VD, targets_BT.ravel(), self.config.vocab_size)
        return losses_N.reshape(targets_BT.shape)
