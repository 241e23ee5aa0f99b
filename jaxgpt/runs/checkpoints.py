"""Checkpoints through orbax: `checkpoints/STEP/` holds the weights and the optimizer's state, unpadded."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from jaxgpt.errors import UserError, summary
from jaxgpt.runs.folder import CHECKPOINTS
from jaxgpt.runs.metrics import best_step, read_metrics, series
from jaxgpt.sharding import Layout, Tree


def saved_steps(folder: Path) -> list[int]:
    """The steps with a whole checkpoint. orbax writes each under another name, and renames it last."""
    return sorted(int(path.name) for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal())


def choose_step(folder: Path, choice: str | int) -> int:
    """The step that `latest`, `best` or a number stands for."""
    steps = saved_steps(folder)
    if not steps:
        raise UserError(f"{folder} has no checkpoint yet. Let its training reach a save, or stop it with Ctrl-C.")
    known: dict[str, int | None] = {"latest": steps[-1], **{str(step): step for step in steps}}
    if choice == "best":
        known["best"] = best_step(series(read_metrics(folder), "val_loss"), steps)
        if known["best"] is None:
            raise UserError(f"No checkpoint of {folder} has a validation loss, so none is the best. Choose latest.")
    if (step := known.get(str(choice))) is None:
        raise UserError(f"{folder} has no checkpoint {choice}. Choose latest, best or one of {steps}.")
    return step


def restore(folder: Path, step: int, specs: dict[str, Tree], layout: Layout) -> dict[str, Tree]:
    """Reads the named parts of a checkpoint straight into their shards, whatever mesh wrote them."""
    path = (folder / CHECKPOINTS / str(step)).absolute()
    try:
        arrays = ocp.load_checkpointables(path, jax.tree.map(layout.stored, specs))
    except Exception as error:  # orbax and tensorstore raise many kinds
        raise UserError(
            f"The checkpoint {path} cannot be read: {summary(error)}\n"
            f"If it is damaged, move it away, and the one before it is used."
        ) from error
    return layout.to_placed(arrays, specs)


@dataclasses.dataclass
class _Best:
    """An orbax policy that keeps the checkpoint with the lowest validation loss."""

    val_losses: dict[int, float]

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step == best_step(self.val_losses, steps) for step in steps]


class Saver:
    """Saves in the background, and keeps the latest `keep` checkpoints and the best by the live `val_losses`."""

    def __init__(self, folder: Path, layout: Layout, keep: int, val_losses: dict[int, float]) -> None:
        self._folder, self._layout = folder, layout
        policies = ocp.training.preservation_policies
        self._checkpointer = ocp.training.Checkpointer(
            (folder / CHECKPOINTS).absolute(),
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), _Best(val_losses)]),
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, arrays: dict[str, Tree], specs: dict[str, Tree]) -> None:
        """Returns once the arrays are copied off the devices. An earlier save's failure is raised here."""
        with self._reported():
            # Forced, or orbax would skip this save while the one before is still being written.
            self._checkpointer.save_checkpointables_async(step, self._layout.to_stored(arrays, specs), force=True)

    def close(self) -> None:
        """Waits for the last save."""
        with self._reported():
            self._checkpointer.close()

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UserError(
                f"A checkpoint could not be written to {self._folder}: {summary(error)}\n"
                f"Those of steps {saved_steps(self._folder)} are whole. Mend the cause, then run the same command."
            ) from error
