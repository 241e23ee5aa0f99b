"""Layers, optimizers and loops from outside the package."""

import dataclasses
import runpy
from pathlib import Path

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgpt
from jaxgpt import config, model
from jaxgpt.kernels import Kernels
from jaxgpt.optim.optimizers import update_rule
from jaxgpt.plan.planner import plan
from tests.helpers import BASE, language_model, learner_on, untimed
from tests.test_generate import greedy_by_full_passes
from tests.test_step import ROWS, take_steps

ROOT = Path(__file__).parents[1]


class Factored(config.Optimizer, kind="factored"):
    pass


class RunningSum(config.Attention, kind="running_sum"):
    returns_state: bool = False


@update_rule.register(Factored)
def factored(options, rate, specs):
    return optax.adafactor(rate, min_dim_size_to_factor=8)


@model.layer.register(RunningSum)
class RunningSumLayer(model.Attention):
    @nn.compact
    def __call__(self, x_BTD, context, cache):
        sums_BTD = jnp.cumsum(x_BTD, axis=1)
        return self.project_out("out", sums_BTD, "heads", False), sums_BTD[
            :, -1
        ] if self.options.returns_state else None


def test_new_parts_train_shard_resume_decode_and_plan(text_file, tmp_path):
    changes = {"data.source": text_file, "model.layers": 1, "model.width": 32, "model.context": 32, "train.steps": 6}
    changes |= {
        "train.log_every": 1,
        "train.eval_every": 3,
        "optimizer.floor": 1,
        "optimizer.warmup": 0,
        "mesh.data": 1,
    }
    own = config.override(config.load_experiment(str(ROOT / "examples/own_parts.py")), changes)
    jaxgpt.train(own, tmp_path / "whole")
    jaxgpt.train(config.override(own, {"train.steps": 3}), tmp_path / "parts")
    jaxgpt.train(config.override(own, {"mesh.data": 1, "mesh.fsdp": 2, "mesh.tensor": 2}), tmp_path / "parts")
    chex.assert_trees_all_close(untimed(tmp_path / "parts"), untimed(tmp_path / "whole"), rtol=2e-3)

    lm = jaxgpt.load(tmp_path / "parts", dtype="float32")
    assert 0.1 < lm.weights["block_0"]["attention"]["gate"]["kernel"].std() < 0.25  # as Flax draws it
    assert lm.generate("The", max_new_tokens=20) == lm.generate("The", max_new_tokens=20, cache=False)
    assert plan(own, "cpu")["kv_cache_bytes_per_token"] == 32 * 4


def test_a_loop_of_ones_own_learns_and_writes(text_file):
    loss, text = runpy.run_path(ROOT / "examples/own_loop.py")["main"](str(text_file), 100)
    assert loss < 0.5 and text.startswith(("The cat", "The moon")) and len(text) == 52


def test_an_optimizer_with_statistics_of_whole_rows_never_sees_padding():
    small = dataclasses.replace(BASE, layers=1, bias=False)
    learners = learner_on(1, 2, 3, model=small), learner_on(model=small, kernels=Kernels())
    ours, right = (take_steps(dataclasses.replace(x, optimizer=Factored()), ROWS // 2)[0] for x in learners)
    chex.assert_trees_all_close(ours, right, rtol=1e-4)


@pytest.mark.parametrize("returns_state", [False, True])
def test_a_layer_that_keeps_no_slots_still_decodes_as_its_full_pass(returns_state):
    lm = language_model(dataclasses.replace(BASE, layers=1, attention=RunningSum(returns_state=returns_state)))
    assert lm.generate("Hello", max_new_tokens=12, temperature=0)[0].tokens == greedy_by_full_passes(lm, "Hello", 12)


def test_adjusted_scores_are_told_how_far_back_each_key_lies():
    class Previous(model.Attention):
        def __call__(self, v_BKSH, context, cached):
            q, k = jnp.zeros((1, 1, 1, context.positions_BT.shape[1], 1)), 0 * v_BKSH
            return self.attend(q, k, v_BKSH, context, cached=cached, scale=1, adjust=lambda s, back: 99.0 * (back == 1))

    layer, values = Previous(None, BASE, Kernels(attention="blocked")), jnp.arange(5.0).reshape(1, 1, 5, 1)
    for places, right in (([0, 1, 2, 3, 4], [0, 0, 1, 2, 3]), ([3], [2])):
        context = model.Context(None, np.array([places]), None, None)
        assert layer.apply({}, values, context, len(places) == 1).ravel().tolist() == pytest.approx(right)
