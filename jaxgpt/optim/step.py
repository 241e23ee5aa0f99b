"""One update, and one validation pass, as pure functions over a mesh."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgpt.config import Optimizer
from jaxgpt.data.batches import Batch
from jaxgpt.model import Transformer, create_weights, declared_weights
from jaxgpt.optim.optimizers import update_rule
from jaxgpt.sharding import BATCH, Layout, Spec, Tree, batch_shards


class State(NamedTuple):
    weights: Tree
    optimizer: Tree


class Metrics(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array  # before clipping


def summed_loss(model: Transformer, weights: Tree, batch: Batch, dropout_keys_B: jax.Array | None = None) -> jax.Array:
    hidden_BTD, _, _ = model.apply({"params": weights}, batch.tokens_BT, dropout_keys_B=dropout_keys_B)
    return jnp.sum(model.apply({"params": weights}, hidden_BTD, batch.targets_BT, method="losses"))


@dataclasses.dataclass(frozen=True)
class Learner:
    """A model and an optimizer on a mesh."""

    model: Transformer
    optimizer: Optimizer
    layout: Layout

    @functools.cached_property
    def specs(self) -> State:
        """A Spec for every array of the state. A moment lies as its weight does; the rest is on every device."""
        weights = declared_weights(self.model)
        by_path = dict(jax.tree.leaves_with_path(weights))

        def spec_of(path: tuple, array: jax.ShapeDtypeStruct) -> Spec:
            owner = next((by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), None)
            axes = owner.axes if owner and owner.shape == array.shape else (None,) * array.ndim
            return Spec(array.shape, axes, dtype=array.dtype)

        shapes = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), weights)
        optimizer = jax.eval_shape(update_rule(self.optimizer, 0.0, weights).init, shapes)
        return State(weights, jax.tree.map_with_path(spec_of, optimizer))

    def create_state(self, seed: int) -> State:
        weights = create_weights(self.specs.weights, self.layout, seed)
        init = update_rule(self.optimizer, 0.0, self.specs.weights).init
        return State(weights, jax.jit(init, out_shardings=self.layout.shardings(self.specs.optimizer))(weights))

    def step(
        self, state: State, batch: Batch, rate: jax.Array, key_data: jax.Array, micro_batch: int
    ) -> tuple[State, Metrics]:
        """One update. `key_data` is two uint32, the seed and the step, and keys dropout.

        They and the rate are arguments, so that one compiled program serves every seed, rate and length of run.
        """
        with jax.sharding.use_abstract_mesh(self.layout.mesh.abstract_mesh):
            loss, grads = self.gradients(state.weights, batch, key_data, micro_batch)
            grad_norm = optax.tree.norm(grads)
            if self.optimizer.clip is not None:
                grads, _ = optax.clip_by_global_norm(self.optimizer.clip).update(grads, optax.EmptyState())
            rule = update_rule(self.optimizer, rate, self.specs.weights)
            updates, optimizer = rule.update(grads, state.optimizer, state.weights)
            return State(optax.apply_updates(state.weights, updates), optimizer), Metrics(loss, grad_norm)

    def gradients(self, weights: Tree, batch: Batch, key_data: jax.Array, micro_batch: int) -> tuple[jax.Array, Tree]:
        """The mean loss of all scored targets and its gradient, whatever the mesh and the micro-batch."""
        targets = jnp.maximum(jnp.sum(batch.targets_BT >= 0), 1)
        keys_B = jax.random.split(jax.random.wrap_key_data(key_data, impl="threefry2x32"), len(batch.tokens_BT))
        one_pass = jax.value_and_grad(lambda weights, rows: summed_loss(self.model, weights, *rows) / targets)

        def accumulate(passes: Tree) -> tuple[jax.Array, Tree]:
            def add(total: Tree, rows: Tree) -> tuple[Tree, None]:
                loss, grads = optax.tree.add(total, one_pass(weights, rows))
                return (loss, jax.lax.with_sharding_constraint(grads, partitions)), None

            return jax.lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(weights)), passes)[0]

        # Each replica adds up its own passes, so gradients cross the `data` axis once an update.
        partitions = jax.tree.map(lambda sharding: sharding.spec, self.layout.shardings(self.specs.weights))
        by_replica = jax.vmap(accumulate, spmd_axis_name="data")(self._grouped((batch, keys_B), micro_batch))
        return jax.tree.map(lambda array: array.sum(axis=0), by_replica)

    def score(self, weights: Tree, batch: Batch) -> jax.Array:
        """The summed loss of a batch that fits in one pass, with no dropout."""
        with jax.sharding.use_abstract_mesh(self.layout.mesh.abstract_mesh):
            rows = self._grouped(batch, len(batch.tokens_BT) // batch_shards(self.layout.mesh))
            rows = jax.tree.map(lambda array: array[:, 0], rows)
            return jax.vmap(functools.partial(summed_loss, self.model, weights), spmd_axis_name="data")(rows).sum()

    def compile_step(self, batch: int, length: int, micro_batch: int) -> jax.stages.Compiled:
        """`step(state, batch, rate, key_data)`, which gives up the memory of the state that it is passed."""
        everywhere = NamedSharding(self.layout.mesh, PartitionSpec())
        step = jax.jit(
            functools.partial(self.step, micro_batch=micro_batch),
            out_shardings=(self.layout.shardings(self.specs), everywhere),
            donate_argnums=0,
            keep_unused=True,
        )
        rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere)
        key_data = jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=everywhere)
        state = jax.tree.map(self.layout.placed, self.specs)
        lowered = step.lower(state, self._batch_shapes(batch, length), rate, key_data)
        return lowered.compile(dict(self.model.kernels.compiler_options))

    def compile_score(self, batch: int, length: int) -> jax.stages.Compiled:
        weights = jax.tree.map(self.layout.placed, self.specs.weights)
        lowered = jax.jit(self.score).lower(weights, self._batch_shapes(batch, length))
        return lowered.compile(dict(self.model.kernels.compiler_options))

    @property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.layout.mesh, BATCH)

    def _batch_shapes(self, batch: int, length: int) -> Batch:
        ids_BT = jax.ShapeDtypeStruct((batch, length), jnp.int32, sharding=self.batch_sharding)
        return Batch(ids_BT, ids_BT)

    def _grouped(self, rows: Tree, micro_batch: int) -> Tree:
        """[B, ...] as [replica, pass, row, ...], with every row left on the device that holds it."""
        data, fsdp = self.layout.mesh.shape["data"], self.layout.mesh.shape["fsdp"]

        def group(array: jax.Array) -> jax.Array:
            rest = array.shape[1:]
            array = array.reshape(data, fsdp, -1, micro_batch, *rest).swapaxes(1, 2)
            array = array.reshape(data, -1, fsdp * micro_batch, *rest)
            return jax.lax.with_sharding_constraint(array, PartitionSpec("data", None, "fsdp"))

        return jax.tree.map(group, rows)
