"""The sum of each token's chosen SwiGLU experts, by their gates. No token is ever dropped.

Tokens are [N, D]; their choices and gates are [N, A]; the weights are gate and up [E, D, F], and down [E, F, D].
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.sharding import PartitionSpec

from jaxgpt.kernels.products import product
from jaxgpt.sharding import partition

Weights = tuple[jax.Array, jax.Array, jax.Array]


class Tiling(NamedTuple):
    lanes: int  # tiles in one batched product
    fetch: int  # fetching an expert's weights takes about as long as putting this many tokens through it


def _experts(x_LCD: jax.Array, gates_LC: jax.Array, weights: Weights) -> jax.Array:
    """L experts, each on its own C tokens."""
    gate_LCF, up_LCF = (product("LCD,LDF->LCF", x_LCD, matrix_LDF) for matrix_LDF in weights[:2])
    hidden_LCF = (jax.nn.silu(gate_LCF) * up_LCF * gates_LC[..., None]).astype(x_LCD.dtype)
    return product("LCF,LFD->LCD", hidden_LCF, weights[2], jnp.float32)


def reference(x_ND: jax.Array, chosen_NA: jax.Array, gates_NA: jax.Array, weights: Weights) -> jax.Array:
    """Every expert on every token, with a gate of zero where it was not chosen."""
    count = len(weights[0])
    gates_EN = jnp.where(chosen_NA == jnp.arange(count)[:, None, None], gates_NA, 0).sum(axis=-1)
    return _experts(jnp.broadcast_to(x_ND, (count, *x_ND.shape)), gates_EN, weights).sum(axis=0).astype(x_ND.dtype)


def tiled(x_ND: jax.Array, chosen_NA: jax.Array, gates_NA: jax.Array, weights: Weights, tiling: Tiling) -> jax.Array:
    """Sorts the choices by expert, cuts each expert's into tiles, and loops over the tiles that there are.

    So the work follows the tokens and not the experts, and the backward pass keeps nothing but the inputs.
    On a mesh, devices that differ in their experts see the same tokens, and each works on its own experts' tiles.
    """
    # A tile balances the half that each expert leaves empty against the fetching of weights for every one.
    mesh = jax.sharding.get_abstract_mesh()
    choices_an_expert = chosen_NA.size / len(weights[0]) / mesh.shape.get("fsdp", 1)
    best = min(math.sqrt(2 * choices_an_expert * tiling.fetch), 2 * choices_an_expert)
    tile = 2 ** max(0, round(math.log2(best)))

    def on_one_device(first_1: jax.Array, x_ND: Any, chosen_NA: Any, gates_NA: Any, weights: Weights) -> jax.Array:
        tiles = _cut(chosen_NA - first_1, len(weights[0]), tile, min(tiling.lanes, chosen_NA.size))
        return _mix(x_ND, gates_NA, weights, tiles)[None]

    firsts = jnp.arange(0, len(weights[0]), len(weights[0]) // mesh.shape.get("expert", 1))
    if mesh.empty:
        return on_one_device(firsts, x_ND, chosen_NA, gates_NA, weights)[0].astype(x_ND.dtype)
    rows, into, out = PartitionSpec("fsdp"), partition("experts", None, "hidden"), partition("experts", "hidden")
    parts_PND = jax.shard_map(
        on_one_device,
        in_specs=(partition("experts"), rows, rows, rows, (into, into, out)),
        out_specs=PartitionSpec(("expert", "tensor"), "fsdp"),
        check_vma=False,
    )(firsts, x_ND, chosen_NA, gates_NA, weights)
    return parts_PND.sum(axis=0).astype(x_ND.dtype)


class _Tiles(NamedTuple):
    """I rounds of L tiles of C choices. There is room for the worst case, and only `rounds` are in use."""

    rounds: jax.Array
    experts_IL: jax.Array
    choices_ILC: jax.Array  # places in the flattened [N, A]; past its end where a tile is not full


def _cut(chosen_NA: jax.Array, count: int, tile: int, lanes: int) -> _Tiles:
    """Choices outside 0 to `count` belong to other devices."""
    total = chosen_NA.size
    chosen_M = jnp.where((chosen_NA >= 0) & (chosen_NA < count), chosen_NA, count).ravel()
    order_M, sizes_E = jnp.argsort(chosen_M), jnp.bincount(chosen_M, length=count)
    tiles_E = -(-sizes_E // tile)
    ends_E, last_tiles_E = jnp.cumsum(sizes_E), jnp.cumsum(tiles_E)

    most = min(total, (total + count * (tile - 1)) // tile)
    numbers_IL = jnp.arange(most + -most % lanes).reshape(-1, lanes)
    experts_IL = (numbers_IL[..., None] >= last_tiles_E[:-1]).sum(axis=-1)
    starts_IL = (ends_E - sizes_E)[experts_IL] + tile * (numbers_IL - (last_tiles_E - tiles_E)[experts_IL])
    places_ILC = starts_IL[..., None] + jnp.arange(tile)
    choices_ILC = jnp.where(places_ILC < ends_E[experts_IL][..., None], order_M.at[places_ILC].get(mode="clip"), total)
    return _Tiles(-(-last_tiles_E[-1] // lanes), experts_IL, choices_ILC)


def _over_tiles(
    work: Callable[[Any, tuple, tuple], Any], start: Any, x_ND: Any, gates_NA: Any, weights: Weights, tiles: _Tiles
) -> Any:
    """Folds `work(total, inputs, places)` over the rounds: what `_experts` takes, and where that was read from."""

    def one_round(i: jax.Array, total: Any) -> Any:
        choices_LC, experts_L = tiles.choices_ILC[i], tiles.experts_IL[i]
        places = (choices_LC // gates_NA.shape[1], choices_LC, (experts_L,) * 3)
        return work(total, jax.tree.map(_take, (x_ND, gates_NA.ravel(), weights), places), places)

    return jax.lax.fori_loop(0, tiles.rounds, one_round, start)


def _take(array: jax.Array, places: jax.Array) -> jax.Array:
    if places.shape == (1,):  # a slice is a plain copy, and a gather is not
        return jax.lax.dynamic_slice_in_dim(array, places[0], 1)
    return array.at[places].get(mode="fill", fill_value=0)


def _add(array: jax.Array, places: jax.Array, parts: jax.Array) -> jax.Array:
    if places.shape == (1,):
        return jax.lax.dynamic_update_slice_in_dim(array, _take(array, places) + parts, places[0], 0)
    return array.at[places].add(parts.astype(array.dtype), mode="drop")


# Under vmap a loop would run to the longest replica's end and copy its whole total in each round. A device holds one
# replica, so taking them in turn costs nothing.
@jax.custom_vjp
@sequential_vmap
def _mix(x_ND: jax.Array, gates_NA: jax.Array, weights: Weights, tiles: _Tiles) -> jax.Array:
    def work(y_ND: jax.Array, inputs: tuple, places: tuple) -> jax.Array:
        return _add(y_ND, places[0], _experts(*inputs))

    return _over_tiles(work, jnp.zeros(x_ND.shape), x_ND, gates_NA, weights, tiles)


@sequential_vmap
def _gradients(saved: tuple, dy_ND: jax.Array) -> tuple:
    x_ND, gates_NA, weights, _ = saved

    def work(totals: tuple, inputs: tuple, places: tuple) -> tuple:
        return jax.tree.map(_add, totals, places, jax.vjp(_experts, *inputs)[1](_take(dy_ND, places[0])))

    zeros = jax.tree.map(functools.partial(jnp.zeros_like, dtype=jnp.float32), (x_ND, gates_NA.ravel(), weights))
    totals = _over_tiles(work, zeros, *saved)
    return jax.tree.map(lambda total, like: total.reshape(like.shape).astype(like.dtype), totals, saved[:3])


_mix.defvjp(lambda *inputs: (_mix(*inputs), inputs), lambda saved, dy_ND: (*_gradients(saved, dy_ND), None))
