"""Sends a run's metrics to Weights & Biases. Nothing here runs unless `train.wandb` names a project."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxgpt import hosts
from jaxgpt.caches import cache_folder, digest_of
from jaxgpt.config import Config, to_dict
from jaxgpt.errors import UserError, summary
from jaxgpt.runs.metrics import Line


@contextlib.contextmanager
def tracking(config: Config, folder: Path, digests: dict[str, str]) -> Iterator[Callable[[Line], None]]:
    """It sends the config and the lines of metrics. A resumed run goes on under the same id."""
    if not config.train.wandb or not hosts.is_first():
        yield lambda line: None
        return
    import wandb

    (local := cache_folder("wandb")).mkdir(parents=True, exist_ok=True)
    identity = digest_of(str(folder.resolve()), digests, config.model, config.optimizer, config.train.seed)
    settings = wandb.Settings(console="off", quiet=True, disable_git=True, disable_code=True, x_disable_meta=True)
    try:
        names = {"project": config.train.wandb, "name": folder.resolve().name, "id": identity}
        run = wandb.init(**names, resume="allow", dir=local, settings=settings)
    except wandb.Error as error:
        raise UserError(f"Weights & Biases refused the run: {summary(error)}\nRun `wandb login` first.") from error
    run.config.update(to_dict(config), allow_val_change=True)
    run.define_metric("*", step_metric="step")  # its own steps could not go back after a crash
    try:
        yield run.log
    finally:
        run.finish()
