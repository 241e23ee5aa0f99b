"""The feed-forward layer."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax

from jaxgpt import config
from jaxgpt.model.base import Layer, layer

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_sigmoid": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
}


@layer.register(config.Mlp)
class Mlp(Layer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        hidden_BTF = self.project_in("up", x_BTD, self.options.width or 4 * self.config.width, "hidden")
        # Recomputed in the backward pass, so that only its input is kept.
        activation = jax.checkpoint(ACTIVATIONS[self.options.activation])
        return self.project_out("down", activation(hidden_BTF), "hidden")
