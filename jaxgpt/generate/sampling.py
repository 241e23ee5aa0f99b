"""From logits to a token. Every setting is an array, so a new value compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt.generate.options import Options

_ALL = 2**31 - 1


class Sampling(NamedTuple):
    temperature: Any  # 0 is greedy
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any


def as_arrays(options: Options) -> Sampling:
    floats = map(np.float32, (options.top_p, options.min_p, options.repetition_penalty))
    return Sampling(np.float32(options.temperature), np.int32(min(options.top_k or _ALL, _ALL)), *floats)


def penalised(logits_BV: jax.Array, tokens_BS: jax.Array, lengths_B: jax.Array, penalty: jax.Array) -> jax.Array:
    """Makes each token that a row holds already less likely. What lies past its length does not count."""

    def apply() -> jax.Array:
        (B, S), V = tokens_BS.shape, logits_BV.shape[1]
        held_BS = jnp.where(jnp.arange(S) < lengths_B[:, None], tokens_BS, V)
        seen_BV = jnp.zeros((B, V), bool).at[jnp.arange(B)[:, None], held_BS].set(True, mode="drop")
        return jnp.where(seen_BV, jnp.where(logits_BV > 0, logits_BV / penalty, logits_BV * penalty), logits_BV)

    return jax.lax.cond(penalty != 1, apply, lambda: logits_BV)


def sample(logits_BV: jax.Array, keys_B: jax.Array, sampling: Sampling) -> jax.Array:
    def draw() -> jax.Array:
        return jax.vmap(jax.random.categorical)(keys_B, filtered(logits_BV, sampling))

    return jax.lax.cond(sampling.temperature > 0, draw, lambda: logits_BV.argmax(axis=-1))


def filtered(logits_BV: jax.Array, sampling: Sampling) -> jax.Array:
    """Float32 logits after the temperature, top-k, top-p and min-p. What is ruled out is minus infinity."""
    logits_BV = logits_BV.astype(jnp.float32)  # noise drawn in bf16 would tie, and favour low ids
    logits_BV = (logits_BV - logits_BV.max(axis=-1, keepdims=True)) / sampling.temperature

    def top_k(x_BV: jax.Array) -> jax.Array:
        return _keep_top(x_BV, jnp.ones(x_BV.shape, jnp.int32), sampling.top_k)

    def top_p(x_BV: jax.Array) -> jax.Array:
        return _keep_top(x_BV, jax.nn.softmax(x_BV), sampling.top_p)

    logits_BV = jax.lax.cond(sampling.top_k < logits_BV.shape[-1], top_k, lambda x: x, logits_BV)
    logits_BV = jax.lax.cond(sampling.top_p < 1, top_p, lambda x: x, logits_BV)
    return jnp.where(logits_BV >= jnp.log(sampling.min_p), logits_BV, -jnp.inf)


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
