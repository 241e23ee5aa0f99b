"""Causal attention with one or many key heads, for training, prefill and decoding alike."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgpt import config
from jaxgpt.kernels.attention import CAUSAL, attend, causal_mask
from jaxgpt.model.base import Context, Layer, dropout, layer
from jaxgpt.sharding import Tree


def write_slots(cache: Tree, new: Tree, positions_BT: jax.Array) -> Tree:
    """Puts each token's entry in the slot of its position. Slots are the last axis but one; past them is dropped."""
    write_row = jax.vmap(lambda slots, entries, positions_T: slots.at[..., positions_T, :].set(entries, mode="drop"))
    return jax.tree.map(lambda slots, entries: write_row(slots, entries, positions_BT), cache, new)


def visible(context: Context, slots: int | None) -> jax.Array:
    """[B, T, S]: with a cache, the slots up to a query's own; with none, its segment up to itself."""
    if slots is not None:
        return jnp.arange(slots) <= context.positions_BT[..., None]
    length = context.positions_BT.shape[1]
    if context.segments_BT is None:
        return causal_mask(length, length)
    return causal_mask(length, length) & (context.segments_BT[:, :, None] == context.segments_BT[:, None, :])


@layer.register(config.MultiHead)
class MultiHead(Layer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array, context: Context, cache: Tree | None) -> tuple[jax.Array, Tree]:
        options, positions = self.options, layer(self.config.positions, self.config, self.kernels, name="positions")
        (B, T, _), K, H = x_BTD.shape, options.key_heads, options.head_size

        def heads(name: str, count: int, placed: bool) -> jax.Array:
            y_BTNH = self.project_in(name, x_BTD, count * H, "heads", options.qkv_bias).reshape(B, T, count, H)
            if placed and options.qk_norm:
                y_BTNH = layer(self.config.norm, self.config, self.kernels, name=f"{name}_norm")(y_BTNH)
            return (positions.turn(y_BTNH, context.positions_BT) if placed else y_BTNH).swapaxes(1, 2)

        q_BKGTH = heads("query", self.config.heads, placed=True).reshape(B, K, -1, T, H)
        seen = {"keys": heads("key", K, placed=True), "values": heads("value", K, placed=False)}
        if cache is not None:
            seen = write_slots(cache, seen, context.positions_BT)
        k_BKSH, v_BKSH = seen["keys"], seen["values"]

        drops = options.dropout and context.dropout_keys_B is not None
        if cache is None and context.segments_BT is None and not drops:
            out_BKGTH = CAUSAL[self.kernels.attention](q_BKGTH, k_BKSH, v_BKSH)
        else:
            visible_BTS = visible(context, None if cache is None else k_BKSH.shape[-2])
            drop = functools.partial(dropout, rate=options.dropout, context=context, place=self.path)
            out_BKGTH = attend(q_BKGTH, k_BKSH, v_BKSH, visible_BTS, drop)
        return self.project_out("out", jnp.moveaxis(out_BKGTH, 3, 1).reshape(B, T, -1), "heads", options.out_bias), seen
