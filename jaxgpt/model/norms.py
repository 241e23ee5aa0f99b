"""Norms. Their statistics are taken in float32, whatever the activations' type."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgpt import config
from jaxgpt.model.layer import Layer, layer
from jaxgpt.model.weights import weight
from jaxgpt.sharding import Spec


@layer.register(config.LayerNorm)
class LayerNorm(Layer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        shape = x_BTD.shape[-1:]
        y_BTD = x_BTD.astype(jnp.float32)
        y_BTD -= y_BTD.mean(axis=-1, keepdims=True)
        y_BTD *= jax.lax.rsqrt(jnp.square(y_BTD).mean(axis=-1, keepdims=True) + self.options.epsilon)
        y_BTD *= weight(self, "scale", Spec(shape, (None,), nn.initializers.ones))
        if self.config.bias:
            y_BTD += weight(self, "bias", Spec(shape, (None,)))
        return y_BTD.astype(x_BTD.dtype)
