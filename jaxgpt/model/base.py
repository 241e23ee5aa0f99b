"""What every layer shares: how it is found from its config variant, projections and dropout."""

import functools
import math
import zlib
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgpt.config import Model
from jaxgpt.kernels import Kernels
from jaxgpt.kernels.products import product
from jaxgpt.model.weights import normal, weight
from jaxgpt.sharding import Spec, shard


class Context(NamedTuple):
    """What a layer may know about its tokens besides their vectors."""

    positions_BT: jax.Array
    segments_BT: jax.Array | None
    dropout_keys_B: jax.Array | None  # None turns dropout off


class Layer(nn.Module):
    options: Any  # the config variant that this layer implements
    config: Model
    kernels: Kernels

    def project_in(self, name: str, x_BTD: jax.Array, size: int, axis: str, bias: bool) -> jax.Array:
        """From the residual stream to `size` values along the named axis."""
        y = Linear(size, ("width", axis), self.config.init_std, bias, name=name)(x_BTD)
        return shard(y, "rows", None, axis)

    def project_out(self, name: str, x: jax.Array, axis: str, bias: bool) -> jax.Array:
        """Back to the residual stream, starting small enough that 2 × layers such terms add up to one."""
        std = self.config.init_std / math.sqrt(2 * self.config.layers)
        return shard(Linear(self.config.width, (axis, "width"), std, bias, name=name)(x), "rows")


@functools.singledispatch
def layer(options: Any, config: Model, kernels: Kernels, *, name: str) -> Any:
    """The Layer for a config variant. `@layer.register(Variant)` on a subclass of Layer adds one."""
    raise NotImplementedError(f"No layer is registered for {type(options).__name__}; see `layer.register`.")


class Linear(nn.Module):
    size: int
    axes: tuple[str, str]
    std: float
    bias: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = weight(self, "kernel", Spec((x.shape[-1], self.size), self.axes, normal(self.std), "matrix"))
        y = product("NI,IO->NO", x.reshape(-1, x.shape[-1]), kernel)  # XLA's CPU products are fastest on two axes
        if self.bias:
            y += weight(self, "bias", Spec((self.size,), self.axes[1:])).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.size)


def dropout(x: jax.Array, rate: float, context: Context, place: tuple[str, ...]) -> jax.Array:
    """A row's mask depends on its own key and the place in the model, so not on how rows are grouped."""
    if rate == 0 or context.dropout_keys_B is None:
        return x
    salt = zlib.crc32("/".join(place).encode())
    keep = jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, salt), 1 - rate, x.shape[1:]))
    return jnp.where(keep(context.dropout_keys_B), x / (1 - rate), 0)
