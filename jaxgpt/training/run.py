"""`train`: starts or resumes a run, from the checks to the plot."""

import contextlib
import os

from jaxgpt.caches import keep_compiled_programs
from jaxgpt.config import Config, Ngram, load_experiment, override
from jaxgpt.console import console, gibibytes, log, plural
from jaxgpt.files import local_folder
from jaxgpt.optim.step import State
from jaxgpt.runs.checkpoints import restore, saved_steps
from jaxgpt.runs.folder import PLOT, Record, locked, write_record
from jaxgpt.runs.metrics import read_metrics, series
from jaxgpt.runs.plot import plot_loss
from jaxgpt.sharding import batch_shards
from jaxgpt.training.counting import count
from jaxgpt.training.fit import compile_fitting_step, step_memory
from jaxgpt.training.job import Job, plan_job
from jaxgpt.training.loop import Loop
from jaxgpt.training.result import Result, result_of
from jaxgpt.training.screen import first_screen, row


def train(config: Config | str | os.PathLike, workdir: str | os.PathLike) -> Result:
    """Trains a config, or the experiment of that name, in `workdir`. It goes on from the latest checkpoint there."""
    config = config if isinstance(config, Config) else load_experiment(os.fspath(config))
    if isinstance(config.model, Ngram):
        return count(config, local_folder(workdir))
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
            return result_of(job.folder, job.corpus, job.length, step)
        loop = _start(job, step, resources)
        loop.run()
    if loop.step:
        plot_loss(job.folder)
    return result_of(job.folder, job.corpus, job.length, loop.step, loop.stop.signal)


def _start(job: Job, step: int, resources: contextlib.ExitStack) -> Loop:
    """A new run's folder is made only once its step is known to fit."""
    learner = job.learner
    first_screen(job, step)
    with console.status("Compiling the step"):
        update, micro_batch = compile_fitting_step(learner, job.batch, job.length, job.config.train.micro_batch)
        passes = job.batch // batch_shards(learner.layout.mesh) // micro_batch
        row(
            "Memory",
            f"{gibibytes(sum(step_memory(update)))} a device, in {plural(passes, 'micro-batch')} of {micro_batch}",
        )
        if step:
            state = State(**restore(job.folder, step, learner.specs._asdict(), learner.layout))
        else:
            state = learner.create_state(job.config.train.seed)
    if not job.earlier:
        resources.enter_context(locked(job.folder, new=True))
    record = Record(override(job.config, {"train.micro_batch": micro_batch}), job.corpus.digests)
    write_record(job.folder, record, job.corpus.tokenizer)
    return Loop(job, update, micro_batch, state, step, resources)
