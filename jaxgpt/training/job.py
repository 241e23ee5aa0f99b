"""Everything that is settled, and checked, before a run writes to its folder."""

import contextlib
import dataclasses
import functools
import math
from pathlib import Path

import jax

from jaxgpt.config import Config, Mesh, Ngram, from_dict, override, to_dict
from jaxgpt.data.batches import count_windows
from jaxgpt.data.corpus import Corpus, open_corpus
from jaxgpt.errors import UserError
from jaxgpt.hardware import Device
from jaxgpt.kernels import choose_kernels
from jaxgpt.model import network
from jaxgpt.model.costs import Outline
from jaxgpt.optim.step import Learner, check_batch
from jaxgpt.runs.folder import Record, check_same_config, check_same_data, earlier_record
from jaxgpt.sharding import Layout, batch_shards, make_mesh
from jaxgpt.tokenizer import Tokenizer
from jaxgpt.training.fit import check_state_fits

UPDATES_A_PASS = 500  # at least, if the batch is left to us
EVAL_BATCHES = 20


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config  # resolved, but for the micro-batch
    folder: Path
    corpus: Corpus
    learner: Learner
    earlier: Record | None
    steps: int
    batch: int
    length: int
    eval_tokens: int

    @property
    def device(self) -> Device:
        return self.learner.layout.mesh.devices.flat[0]

    @functools.cached_property
    def flops_per_token(self) -> int:
        return Outline(self.learner.model).flops_per_token(self.length)


def settled(config: Config, folder: Path) -> tuple[Config, int, Record | None]:
    """The config as far as it resolves with no data, its length, and the run that the folder holds, if it agrees."""
    config = from_dict(to_dict(config))
    length = config.train.length or config.model.context
    config = override(config, {"model": config.model.resolved(), "train.length": length})
    if earlier := earlier_record(folder):
        # A run keeps the batch that was chosen for it, though on other devices the choice would differ.
        if not isinstance(config.model, Ngram) and (batch := config.train.batch or earlier.config.train.batch):
            config = _with_batch(config, batch)
        check_same_config(folder, earlier.config, config, "model.vocab")
    return config, length, earlier


def with_vocab(config: Config, tokenizer: Tokenizer) -> Config:
    if (vocab := config.model.vocab or tokenizer.size) < tokenizer.size:
        raise UserError(
            f"model.vocab={vocab:,} is less than the {tokenizer.size:,} tokens of {tokenizer.name}. Leave it out."
        )
    return override(config, {"model.vocab": vocab})


def plan_job(config: Config, folder: Path) -> Job:
    """Makes every check that needs no tokens before it prepares any. A refusal leaves the disk as it was."""
    config, length, earlier = settled(config, folder)
    mesh = make_mesh(config.mesh, jax.devices())
    _checked_learner(override(config, {"model.vocab": config.model.vocab or 1}), mesh)
    if config.train.batch:
        check_batch(config.train.batch, config.train.micro_batch, batch_shards(mesh))

    with contextlib.ExitStack() as drafts:
        corpus = open_corpus(config.data, length, drafts)
        config = _resolved(config, corpus, mesh, length)
        if earlier:
            check_same_data(folder, earlier, config, corpus.digests)
            check_same_config(folder, earlier.config, config)
        learner = _checked_learner(config, mesh)

    train = config.train
    assert train.steps and train.batch and train.eval_tokens
    return Job(config, folder, corpus, learner, earlier, train.steps, train.batch, length, train.eval_tokens)


def _checked_learner(config: Config, mesh: jax.sharding.Mesh) -> Learner:
    kernels = choose_kernels(config.model, mesh.devices.flat[0], training=True)
    learner = Learner(network(config.model, kernels), config.optimizer, Layout(mesh, kernels.vocab_multiple))
    learner.layout.check(learner.specs.weights, config.model.key_heads)
    check_state_fits(learner)
    return learner


def _with_batch(config: Config, batch: int) -> Config:
    assert config.train.length
    eval_tokens = config.train.eval_tokens or EVAL_BATCHES * batch * config.train.length
    return override(config, {"train.batch": batch, "train.eval_tokens": eval_tokens})


def _resolved(config: Config, corpus: Corpus, mesh: jax.sharding.Mesh, length: int) -> Config:
    train, windows = config.train, count_windows(corpus.train, length)
    batch = train.batch or suitable_batch(windows, train.batch_tokens // length, batch_shards(mesh))
    check_batch(batch, train.micro_batch, batch_shards(mesh))
    changes = {"train.steps": train.steps or math.ceil(train.epochs * windows / batch), "mesh": Mesh(**mesh.shape)}
    return override(_with_batch(with_vocab(config, corpus.tokenizer), batch), changes)


def suitable_batch(windows: int, most: int, multiple: int) -> int:
    """The recipe's `most` where the data is large. On less, that would leave too few updates to learn from."""
    enough = max(8, windows // UPDATES_A_PASS)
    wish = most if most <= enough else 1 << (enough.bit_length() - 1)
    return max(1, round(wish / multiple)) * multiple
