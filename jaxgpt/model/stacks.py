"""Runs of like blocks as one stack of weights, which a transformer scans. It then compiles one block, at any depth.

Only a training step stacks them, as its own copy. What is stored, and what decoding reads, stays one entry a block.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax

from jaxgpt.config import Transformer
from jaxgpt.model.network import Network
from jaxgpt.sharding import Tree

DEEP = 24  # up to this many layers, an unrolled step is worth its compiling


def runs_to_scan(model: Network) -> dict[str, range]:
    """By the name of their stack. Recomputation needs the loop, which keeps XLA from undoing it."""
    if not isinstance(model.config, Transformer) or not (model.kernels.recompute or model.config.layers > DEEP):
        return {}
    config = model.config.resolved()
    groups = (list(group) for _, group in itertools.groupby(range(config.layers), config.at_layer))
    runs = [range(group[0], group[-1] + 1) for group in groups if len(group) > 1 or model.kernels.recompute]
    return {f"stack_{run.start}": run for run in runs}


def stacked(tree: Tree, runs: dict[str, range], stack: Callable[..., Any]) -> Tree:
    """`stack` is given the leaves that the blocks of a run have under one name."""
    rest = dict(tree)
    stacks = {name: jax.tree.map(stack, *(rest.pop(f"block_{i}") for i in run)) for name, run in runs.items()}
    return rest | stacks


def unstacked(tree: Tree, runs: dict[str, range]) -> Tree:
    blocks = {
        f"block_{i}": jax.tree.map(operator.itemgetter(i - run.start), tree[name])
        for name, run in runs.items()
        for i in run
    }
    return {name: value for name, value in tree.items() if name not in runs} | blocks
