"""From the stored weights to those that decoding and scoring read: transposed, joined, and in int8 if asked."""

import functools

import jax
import jax.numpy as jnp

from jaxgpt.kernels.matrices import Joined, Quantized, Standardised, Transposed
from jaxgpt.kernels.products import Matrix
from jaxgpt.sharding import Layout, Tree


def for_serving(weights: Tree, specs: Tree, layout: Layout, *, int8: bool) -> Tree:
    """It uses up `weights`, one layer at a time."""
    joins = layout.mesh.shape["tensor"] == 1  # or a device's share of the joined matrix would not be its own heads

    def converted(kernels: list[jax.Array]) -> Matrix:
        matrix = jax.block_until_ready(_laid_out(kernels, int8))
        for kernel in kernels:
            kernel.delete()
        return matrix

    def in_module(weights: Tree, specs: Tree) -> Tree:
        if not isinstance(specs, dict):
            return weights
        if getattr(specs.get("kernel"), "takes_matrix", False):
            return weights | ({"kernel": converted([weights["kernel"]])} if "kernel" in weights else {})
        names = [name for name, inner in specs.items() if isinstance(inner, dict) and _is_joinable(inner.get("kernel"))]
        joined = {}
        if joins and len(names) > 1:
            sizes = tuple((name, specs[name]["kernel"].shape[1]) for name in names)
            joined["joined"] = Joined(converted([weights[name].pop("kernel") for name in names]), sizes)
        return {name: in_module(weights[name], inner) for name, inner in specs.items()} | joined

    weights = in_module(weights, specs)
    if int8 and "block_0" in weights:  # a tied table stays too, since looking up a row reads little of it
        weights["int8_head"] = jax.jit(Standardised.of)(weights.pop("head", weights["tokens"]))
    return weights


def _is_joinable(spec: Tree) -> bool:
    return getattr(spec, "reads_stream", False)


@functools.partial(jax.jit, static_argnums=1)
def _laid_out(kernels: list[jax.Array], int8: bool) -> Matrix:
    matrix_OI = jnp.concatenate([kernel.T for kernel in kernels])
    return Quantized.of(matrix_OI) if int8 else Transposed(matrix_OI)
