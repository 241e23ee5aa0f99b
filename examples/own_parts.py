"""A new kind of attention and a new optimizer, in an experiment file outside the package.

    jaxgpt --config=examples/own_parts.py
    jaxgpt generate runs/own_parts --experiment=examples/own_parts.py --prompt="def "

Sharding, resuming, cached decoding and `plan` follow from what is written here.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxgpt import config, model
from jaxgpt.optim.optimizers import update_rule
from jaxgpt.sharding import Tree


class SharedKeys(config.Attention, kind="shared_keys"):
    """Each head's keys are its values too, which halves the cache. Scores fade with distance, as in ALiBi."""

    gate: bool = True  # opens each head by itself


@model.layer.register(SharedKeys)
class SharedKeysLayer(model.Attention):
    @nn.compact
    def __call__(self, x_BTD: jax.Array, context: model.Context, cache: Tree) -> tuple[jax.Array, Tree]:
        (B, T, D), N = x_BTD.shape, self.config.heads

        def heads(name: str) -> jax.Array:
            # project_in's weights are sharded, and LoRA and int8 reach them.
            return self.project_in(name, x_BTD, D, "heads", bias=False).reshape(B, T, N, -1).swapaxes(1, 2)

        seen_BNSH = model.write_slots(cache, heads("key"), context.positions_BT)
        slopes_N111 = 2.0 ** (-8 * jnp.arange(1, N + 1) / N).reshape(N, 1, 1, 1)
        out_BTNH = self.attend(
            heads("query")[:, :, None], seen_BNSH, seen_BNSH, context, cached=cache is not None, scale=(N / D) ** 0.5,
            adjust=lambda scores, back: scores - slopes_N111 * back,
        )  # fmt: skip
        if self.options.gate:  # Flax's own layers work too; every device holds their weights whole
            out_BTNH *= jax.nn.sigmoid(nn.Dense(N, dtype=x_BTD.dtype, name="gate")(x_BTD))[..., None]
        return self.join(out_BTNH, bias=False), seen_BNSH


class Lion(config.Optimizer, kind="lion"):
    weight_decay: float = 0.5


@update_rule.register(Lion)
def lion(options: Lion, rate: jax.Array | float, specs: Tree) -> optax.GradientTransformation:
    return optax.lion(rate, weight_decay=options.weight_decay, mask=jax.tree.map(lambda spec: spec.is_large, specs))


def get_config() -> config.Config:
    return config.Config(
        model=config.Transformer(layers=2, width=128, heads=4, context=64, attention=SharedKeys()),
        data=config.Data(tokenizer="bytes"),
        train=config.Train(steps=1000, batch=16),
        optimizer=Lion(lr=5e-4),
    )
