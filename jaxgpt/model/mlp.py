"""The feed-forward layer."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax

from jaxgpt import config
from jaxgpt.model.layer import Layer, layer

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
        return self.project_out("down", ACTIVATIONS[self.options.activation](hidden_BTF), "hidden")
