"""The one matrix product."""

from typing import Any

import jax
import jax.numpy as jnp


def product(axes: str, a: jax.Array, b: jax.Array, result: Any = None) -> jax.Array:
    """`einsum` in the type of `a`, with its result in that type or in `result`.

    Float32 means float32: by default GPUs and TPUs would round its inputs to about three digits.
    """
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(axes, a, b.astype(a.dtype), precision=precision, preferred_element_type=result or a.dtype)
