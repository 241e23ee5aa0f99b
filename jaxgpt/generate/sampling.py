"""From logits to a token. Every setting is an array, so a new value compiles nothing."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt.errors import UserError

_ALL = 2**31 - 1


class Sampling(NamedTuple):
    temperature: Any  # 0 is greedy
    top_k: Any
    top_p: Any


def checked_sampling(temperature: float, top_k: int | None, top_p: float) -> Sampling:
    if not 0 <= temperature < math.inf:
        raise UserError(f"The temperature cannot be {temperature}. Give 0 for greedy, or more for variety.")
    if top_k is not None and top_k < 0:
        raise UserError(f"top_k cannot be {top_k}. Give 1 or more, or leave it out to keep every token.")
    if not 0 < top_p <= 1:
        raise UserError(f"top_p cannot be {top_p}. Give more than 0 and at most 1.")
    return Sampling(np.float32(temperature), np.int32(min(top_k or _ALL, _ALL)), np.float32(top_p))


def sample(logits_BV: jax.Array, keys_B: jax.Array, sampling: Sampling) -> jax.Array:
    def draw() -> jax.Array:
        return jax.vmap(jax.random.categorical)(keys_B, filtered(logits_BV, sampling))

    return jax.lax.cond(sampling.temperature > 0, draw, lambda: logits_BV.argmax(axis=-1))


def filtered(logits_BV: jax.Array, sampling: Sampling) -> jax.Array:
    """Float32 logits after the temperature, then top-k, then top-p. What is ruled out is minus infinity."""
    logits_BV = logits_BV.astype(jnp.float32)  # noise drawn in bf16 would tie, and favour low ids
    logits_BV = (logits_BV - logits_BV.max(axis=-1, keepdims=True)) / sampling.temperature

    def top_k(x_BV: jax.Array) -> jax.Array:
        return _keep_top(x_BV, jnp.ones(x_BV.shape, jnp.int32), sampling.top_k)

    def top_p(x_BV: jax.Array) -> jax.Array:
        return _keep_top(x_BV, jax.nn.softmax(x_BV), sampling.top_p)

    logits_BV = jax.lax.cond(sampling.top_k < logits_BV.shape[-1], top_k, lambda x: x, logits_BV)
    return jax.lax.cond(sampling.top_p < 1, top_p, lambda x: x, logits_BV)


def _keep_top(logits_BV: jax.Array, mass_BV: jax.Array, limit: jax.Array) -> jax.Array:
    """Keeps the best tokens until their mass reaches `limit`; of equals, the lower ids. Logits must be at most 0.

    There is no sort: the cut is found bit by bit, since floats of one sign are ordered as their bits are.
    """
    depth_BV = jax.lax.bitcast_convert_type(jnp.abs(logits_BV), jnp.int32)

    def mass_above(depth_B1: jax.Array) -> jax.Array:
        return jnp.where(depth_BV < depth_B1, mass_BV, 0).sum(axis=-1, keepdims=True)

    def try_bit(bit: jax.Array, cut_B1: jax.Array) -> jax.Array:
        deeper_B1 = cut_B1 | (1 << (30 - bit))
        return jnp.where(mass_above(deeper_B1) < limit, deeper_B1, cut_B1)

    cut_B1 = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(depth_BV[:, :1]))
    tied_BV = jnp.where(depth_BV == cut_B1, mass_BV, 0)
    room_BV = mass_above(cut_B1) + jnp.cumsum(tied_BV, axis=-1) - tied_BV < limit
    return jnp.where((depth_BV < cut_B1) | ((depth_BV == cut_B1) & room_BV), logits_BV, -jnp.inf)
