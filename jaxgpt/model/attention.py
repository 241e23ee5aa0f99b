"""Causal multi-head attention, for training, prefill and decoding alike."""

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
        B, T, D = x_BTD.shape

        def heads(name: str) -> jax.Array:
            return self.project_in(name, x_BTD, D, "heads").reshape(B, T, self.config.heads, -1).swapaxes(1, 2)

        q_BKGTH = heads("query")[:, :, None]
        seen = {"keys": heads("key"), "values": heads("value")}
        if cache is not None:
            seen = write_slots(cache, seen, context.positions_BT)
        k_BKSH, v_BKSH = seen["keys"], seen["values"]

        if cache is None and context.segments_BT is None and not self.options.dropout:
            out_BKGTH = CAUSAL[self.kernels.attention](q_BKGTH, k_BKSH, v_BKSH)
        else:
            visible_BTS = visible(context, None if cache is None else k_BKSH.shape[-2])
            drop = functools.partial(dropout, rate=self.options.dropout, context=context, place=self.path)
            out_BKGTH = attend(q_BKGTH, k_BKSH, v_BKSH, visible_BTS, drop)
        return self.project_out("out", jnp.moveaxis(out_BKGTH, 3, 1).reshape(B, T, D), "heads"), seen
