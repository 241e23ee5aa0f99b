"""From an optimizer's config to its optax transformation and its schedule."""

import math
from collections.abc import Callable

import jax
import optax

from jaxgpt.config import AdamW, Muon, Optimizer
from jaxgpt.config.sections import Implementations
from jaxgpt.optim.muon import muon
from jaxgpt.sharding import Tree, resize

# `update_rule(options, rate, specs)` is an optimizer's transformation at one learning rate.
update_rule = Implementations("update_rule")
update_rule.register(Muon)(muon)


@update_rule.register(AdamW)
def _adamw(options: AdamW, rate: jax.Array | float, specs: Tree) -> optax.GradientTransformation:
    decays = jax.tree.map(lambda spec: spec.is_large, specs)
    return optax.adamw(
        rate, options.beta1, options.beta2, options.epsilon, weight_decay=options.weight_decay, mask=decays
    )


def unpadded(rule: optax.GradientTransformation, specs: Tree) -> optax.GradientTransformation:
    """For weights whose vocabulary is padded. The rule never sees that, so no mesh or device changes its statistics."""

    def cut(arrays: Tree) -> Tree:
        return jax.tree.map(lambda array, spec: resize(array, spec.shape), arrays, specs)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        updates, state = rule.update(cut(grads), state, cut(params))
        return jax.tree.map(lambda new, like: resize(new, like.shape), updates, grads), state

    return optax.GradientTransformation(lambda params: rule.init(cut(params)), update)


def warmup_steps(options: Optimizer, steps: int) -> int:
    return max(1, round(options.warmup * steps))


def schedule(options: Optimizer, steps: int) -> Callable[[int], float]:
    """The rate of update n, counted from 1: the peak at the warm-up's last update, the floor at the run's last."""
    warmup = warmup_steps(options, steps)
    held = warmup + options.hold * (steps - warmup)

    def rate(n: int) -> float:
        if n <= held:
            return options.lr * min(1, n / warmup)
        gone = min(1, (n - held) / max(steps - held, 1e-9))
        left = 1 - gone if options.decay == "linear" else (1 + math.cos(math.pi * gone)) / 2
        return options.lr * (options.floor + (1 - options.floor) * left)

    return rate
