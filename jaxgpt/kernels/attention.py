"""Attention. Queries are [B, K, G, T, H]; keys and values are [B, K, S, H]."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgpt.kernels.products import product
from jaxgpt.sharding import partition

QUERY_BLOCK = 128


def attend(
    q_BKGTH: jax.Array,
    k_BKSH: jax.Array,
    v_BKSH: jax.Array,
    visible_BTS: jax.Array,
    dropout: Callable[[jax.Array], jax.Array] = lambda weights: weights,
) -> jax.Array:
    """Attention under any mask in which every query sees at least one key."""
    scale = q_BKGTH.shape[-1] ** -0.5
    scores_BKGTS = scale * product("BKGTH,BKSH->BKGTS", q_BKGTH, k_BKSH, jnp.float32)
    weights_BKGTS = jax.nn.softmax(jnp.where(visible_BTS[:, None, None], scores_BKGTS, -jnp.inf))
    return product("BKGTS,BKSH->BKGTH", dropout(weights_BKGTS).astype(v_BKSH.dtype), v_BKSH)


def causal_mask(queries: int, keys: int) -> jax.Array:
    """[1, T, S] for queries that stand at the last T of S places."""
    return jnp.tri(queries, keys, keys - queries, dtype=bool)[None]


def reference(q_BKGTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array) -> jax.Array:
    return attend(q_BKGTH, k_BKSH, v_BKSH, causal_mask(q_BKGTH.shape[-2], k_BKSH.shape[-2]))


def blocked(q_BKGTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array) -> jax.Array:
    """Each block of queries meets only the keys up to its end, which skips nearly half of the work."""
    length = q_BKGTH.shape[-2]
    size = max(QUERY_BLOCK, length // 8)  # more blocks would save little and compile slowly
    spans = [(start, start + size) for start in range(0, length, size)]
    blocks = [reference(q_BKGTH[..., a:b, :], k_BKSH[..., :b, :], v_BKSH[..., :b, :]) for a, b in spans]
    return jnp.concatenate(blocks, axis=-2)


def cudnn(q_BKGTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array) -> jax.Array:
    """Flash attention on NVIDIA GPUs. XLA cancels these transposes against the layer's own."""

    def on_one_device(q_BKGTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array) -> jax.Array:
        B, K, G, T, H = q_BKGTH.shape
        q, k, v = (x.swapaxes(1, 2) for x in (q_BKGTH.reshape(B, K * G, T, H), k_BKSH, v_BKSH))
        out_BTNH = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        return out_BTNH.swapaxes(1, 2).reshape(q_BKGTH.shape)

    if jax.sharding.get_abstract_mesh().empty:
        return on_one_device(q_BKGTH, k_BKSH, v_BKSH)
    # Also on a mesh of one device: outside shard_map, cuDNN's call defeats the compilation cache.
    spec = partition("rows", "heads")
    return jax.shard_map(on_one_device, in_specs=spec, out_specs=spec, check_vma=False)(q_BKGTH, k_BKSH, v_BKSH)


CAUSAL = {"reference": reference, "blocked": blocked, "cudnn": cudnn}
