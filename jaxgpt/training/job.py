"""Everything that is settled, and checked, before a run writes to its folder."""

import contextlib
import dataclasses
import math
from pathlib import Path

import jax

from jaxgpt.config import Config, Mesh, from_dict, override, to_dict
from jaxgpt.data.batches import count_windows
from jaxgpt.data.corpus import Corpus, open_corpus
from jaxgpt.errors import UserError, nearest_divisors
from jaxgpt.hardware import Device
from jaxgpt.kernels import choose_kernels
from jaxgpt.model import Transformer, count_parameters
from jaxgpt.optim.step import Learner
from jaxgpt.runs.folder import Record, check_same_config, check_same_data, earlier_record
from jaxgpt.sharding import Layout, batch_shards, make_mesh
from jaxgpt.training.fit import check_state_fits

LARGEST_BATCH = 524_288  # tokens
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

    @property
    def flops_per_token(self) -> int:
        """6 a weight, and causal attention. An untied token table is only looked up."""
        specs, model = self.learner.specs.weights, self.config.model
        multiplied = count_parameters(specs) - (0 if model.tied else count_parameters(specs["tokens"]))
        return 6 * multiplied + 6 * model.layers * model.heads * model.head_size * self.length


def plan_job(config: Config, folder: Path) -> Job:
    """Makes every check that needs no tokens before it prepares any. A refusal leaves the disk as it was."""
    config = from_dict(to_dict(config))
    length = config.train.length or config.model.context
    config = override(config, {"model": config.model.resolved(), "train.length": length})
    earlier = earlier_record(folder)
    if earlier:
        config = _as_before(config, earlier.config)
        same_vocab = override(config, {"model.vocab": config.model.vocab or earlier.config.model.vocab})
        check_same_config(folder, earlier.config, same_vocab)

    mesh = make_mesh(config.mesh, jax.devices())
    _checked_learner(override(config, {"model.vocab": config.model.vocab or 1}), mesh)
    if config.train.batch:
        _check_batch(config.train.batch, config.train.micro_batch, batch_shards(mesh))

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
    learner = Learner(Transformer(config.model, kernels), config.optimizer, Layout(mesh, kernels.vocab_multiple))
    learner.layout.check(learner.specs.weights, config.model.key_heads)
    check_state_fits(learner)
    return learner


def _as_before(config: Config, earlier: Config) -> Config:
    """A run keeps the batch that was chosen for it, though on other devices the choice would differ."""
    batch = config.train.batch or earlier.train.batch
    assert batch and config.train.length
    eval_tokens = config.train.eval_tokens or EVAL_BATCHES * batch * config.train.length
    return override(config, {"train.batch": batch, "train.eval_tokens": eval_tokens})


def _resolved(config: Config, corpus: Corpus, mesh: jax.sharding.Mesh, length: int) -> Config:
    train, tokenizer = config.train, corpus.tokenizer
    if (vocab := config.model.vocab or tokenizer.size) < tokenizer.size:
        raise UserError(
            f"model.vocab={vocab:,} is less than the {tokenizer.size:,} tokens of {tokenizer.name}. Leave it out."
        )
    windows = count_windows(corpus.train, length)
    batch = train.batch or suitable_batch(windows, length, batch_shards(mesh))
    _check_batch(batch, train.micro_batch, batch_shards(mesh))
    return override(
        config,
        {
            "model.vocab": vocab,
            "train.batch": batch,
            "train.steps": train.steps or math.ceil(train.epochs * windows / batch),
            "train.eval_tokens": train.eval_tokens or EVAL_BATCHES * batch * length,
            "mesh": Mesh(**mesh.shape),
        },
    )


def suitable_batch(windows: int, length: int, multiple: int) -> int:
    """GPT-2's batch where the data is large. On less, that would leave too few updates to learn from."""
    wish = min(LARGEST_BATCH // length, max(8, windows // UPDATES_A_PASS))
    power_of_two = 1 << max(0, wish.bit_length() - 1)
    return max(1, round(power_of_two / multiple)) * multiple


def _check_batch(batch: int, micro_batch: int | None, shards: int) -> None:
    if batch % shards:
        raise UserError(
            f"train.batch={batch} does not divide over {shards} devices (mesh.data × mesh.fsdp); "
            f"try {max(1, round(batch / shards)) * shards} in a new run, or mesh.data={math.gcd(batch, shards)} alone."
        )
    if micro_batch and batch // shards % micro_batch:
        raise UserError(
            f"train.micro_batch={micro_batch} does not divide the {batch // shards} sequences that a device gets of "
            f"train.batch={batch}; try {nearest_divisors(batch // shards, micro_batch)}."
        )
