"""`train`: starts or resumes a run, from the checks to the plot."""

import contextlib
import dataclasses
import os
from pathlib import Path

from jaxgpt.caches import keep_compiled_programs
from jaxgpt.config import Config, load_experiment, override
from jaxgpt.console import console, log, plural
from jaxgpt.errors import UserError
from jaxgpt.files import local_folder
from jaxgpt.optim.step import State
from jaxgpt.runs.checkpoints import restore, saved_steps
from jaxgpt.runs.folder import PLOT, Record, earlier_record, locked, write_record
from jaxgpt.runs.metrics import read_metrics, series
from jaxgpt.runs.plot import plot_loss
from jaxgpt.sharding import batch_shards
from jaxgpt.training.fit import compile_fitting_step, step_memory
from jaxgpt.training.job import Job, plan_job
from jaxgpt.training.loop import Loop
from jaxgpt.training.screen import first_screen, row


@dataclasses.dataclass(frozen=True)
class Result:
    workdir: Path
    step: int
    loss: float | None  # the last that was logged
    val_loss: float | None  # if this step was evaluated
    peak_memory: int | None  # bytes on the first device, where it keeps count
    stopped_by: int | None  # the signal that ended the run before its last step, if one did
    opening: str  # the first words of the validation text: a prompt that suits the model


def train(config: Config | str | os.PathLike, workdir: str | os.PathLike) -> Result:
    """Trains a config, or the experiment of that name, in `workdir`. It goes on from the latest checkpoint there."""
    config = config if isinstance(config, Config) else load_experiment(os.fspath(config))
    job = plan_job(config, local_folder(workdir))
    keep_compiled_programs()
    with contextlib.ExitStack() as resources:
        if job.earlier:
            resources.enter_context(locked(job.folder))
        step = max(saved_steps(job.folder), default=0)
        validated = not len(job.corpus.val) or step in series(read_metrics(job.folder), "val_loss")
        if step > job.steps or (step == job.steps and validated):
            past = f", past train.steps={job.steps}" * (step > job.steps)
            log(f"{job.folder} is finished, at step {step:,}{past}. To train it further, raise --config.train.steps.")
            if not (job.folder / PLOT).exists():
                plot_loss(job.folder)
            return _result(job, step, None)
        loop = _start(job, step, resources)
        loop.run()
    if loop.step:
        plot_loss(job.folder)
    return _result(job, loop.step, loop.stop.signal)


def _start(job: Job, step: int, resources: contextlib.ExitStack) -> Loop:
    """A new run's folder is made only once its step is known to fit."""
    learner = job.learner
    first_screen(job, step)
    with console.status("Compiling the step"):
        update, micro_batch = compile_fitting_step(learner, job.batch, job.length, job.config.train.micro_batch)
        passes = job.batch // batch_shards(learner.layout.mesh) // micro_batch
        row(
            "Memory",
            f"{sum(step_memory(update)) / 2**30:.2f} GiB a device, in {plural(passes, 'micro-batch')} of {micro_batch}",
        )
        if step:
            state = State(**restore(job.folder, step, learner.specs._asdict(), learner.layout))
        else:
            state = learner.create_state(job.config.train.seed)
    if not job.earlier:
        resources.enter_context(locked(job.folder))
        if earlier_record(job.folder):
            raise UserError(f"Another run has just started in {job.folder}. Choose another --workdir.")
    record = Record(override(job.config, {"train.micro_batch": micro_batch}), job.corpus.digests)
    write_record(job.folder, record, job.corpus.tokenizer)
    return Loop(job, update, micro_batch, state, step, resources)


def _result(job: Job, step: int, stopped_by: int | None) -> Result:
    lines = read_metrics(job.folder)
    loss, val_loss = next(reversed(series(lines, "loss").values()), None), series(lines, "val_loss").get(step)
    corpus = job.corpus
    ids = (corpus.val if len(corpus.val) else corpus.train).read(0, min(8, job.length // 2))
    peak_memory = (job.device.memory_stats() or {}).get("peak_bytes_in_use")
    return Result(
        job.folder, step, loss, val_loss, peak_memory, stopped_by, corpus.tokenizer.decode(ids).strip("\ufffd")
    )
