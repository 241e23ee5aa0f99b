"""Positions. A kind may add to the embeddings, turn the queries and keys, or both."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt import config
from jaxgpt.model.base import Layer, layer
from jaxgpt.model.weights import normal, weight
from jaxgpt.sharding import Spec, look_up


class Positions(Layer):
    def __call__(self, x_BTD: jax.Array, positions_BT: jax.Array) -> jax.Array:
        return x_BTD

    def turn(self, x_BTNH: jax.Array, positions_BT: jax.Array) -> jax.Array:
        return x_BTNH


@layer.register(config.Learned)
class Learned(Positions):
    @nn.compact
    def __call__(self, x_BTD: jax.Array, positions_BT: jax.Array) -> jax.Array:
        model = self.config
        table = Spec((model.context, model.width), (None, "width"), normal(model.init_std), "table")
        return x_BTD + look_up(weight(self, "table", table), positions_BT)


@layer.register(config.Rotary)
class Rotary(Positions):
    def turn(self, x_BTNH: jax.Array, positions_BT: jax.Array) -> jax.Array:
        """Value i pairs with value i + H/2. The angles are float32: bf16 cannot tell position 256 from 257."""
        angles = positions_BT[..., None, None].astype(jnp.float32) * frequencies(self.options, x_BTNH.shape[-1])
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x_BTNH, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTNH.dtype)


def frequencies(options: config.Rotary, head_size: int) -> np.ndarray:
    """Radians a position, for each pair."""
    plain = options.base ** -(np.arange(0, head_size, 2) / head_size)
    turns = plain * options.original_context / (2 * np.pi)
    kept = np.clip((turns - options.low_turns) / (options.high_turns - options.low_turns), 0, 1)
    return (plain * (kept + (1 - kept) / options.stretch)).astype(np.float32)
