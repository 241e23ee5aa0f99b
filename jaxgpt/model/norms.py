"""Norms. Their statistics are taken in float32, whatever the activations' type."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgpt import config
from jaxgpt.model.base import Layer, layer
from jaxgpt.model.weights import weight
from jaxgpt.sharding import Spec


@layer.register(config.LayerNorm)
class LayerNorm(Layer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        shape = x_BTD.shape[-1:]
        scale_D = weight(self, "scale", Spec(shape, (None,), nn.initializers.ones))
        bias_D = weight(self, "bias", Spec(shape, (None,))) if self.config.bias else 0.0
        # Recomputed in the backward pass, so that no float32 copy of the stream is kept.
        return jax.checkpoint(_layer_norm, static_argnums=3)(x_BTD, scale_D, bias_D, self.options.epsilon)


def _layer_norm(x_BTD: jax.Array, scale_D: jax.Array, bias_D: jax.Array | float, epsilon: float) -> jax.Array:
    y_BTD = x_BTD.astype(jnp.float32)
    y_BTD -= y_BTD.mean(axis=-1, keepdims=True)
    y_BTD *= jax.lax.rsqrt(jnp.square(y_BTD).mean(axis=-1, keepdims=True) + epsilon)
    return (y_BTD * scale_D + bias_D).astype(x_BTD.dtype)
