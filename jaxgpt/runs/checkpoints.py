"""Checkpoints through orbax: `checkpoints/STEP/` holds the weights and the optimizer's state, unpadded.

Its checksums are written last and deleted first, and meanwhile a file `STEP.partial` stands beside it. That tells an
unfinished checkpoint from a damaged one with no renaming of folders, which object stores lack.
"""

import concurrent.futures
import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from etils import epath
from orbax.checkpoint import v1 as ocp

from jaxgpt import hosts
from jaxgpt.console import log
from jaxgpt.errors import UserError, summary
from jaxgpt.remote import is_remote
from jaxgpt.runs import checksums
from jaxgpt.runs.folder import CHECKPOINTS
from jaxgpt.runs.metrics import best_step, read_metrics, series
from jaxgpt.sharding import Layout, Tree

PARTIAL = ".partial"
BASE = "base"  # in place of a step: the weights that LoRA leaves frozen, which are stored once


def _path(folder: Path, name: str | int = "") -> epath.Path:
    return epath.Path(folder if is_remote(folder) else Path(folder).absolute()) / CHECKPOINTS / str(name)


def _names(folder: Path) -> set[str]:
    return {path.name for path in _path(folder).iterdir()} if _path(folder).exists() else set()


def saved_steps(folder: Path) -> list[int]:
    """The steps whose checkpoints were finished."""
    names = _names(folder)
    return sorted(int(n) for n in names if n.isdecimal() and (n + PARTIAL not in names or _has_checksums(folder, n)))


def _has_checksums(folder: Path, step: int | str) -> bool:
    return (_path(folder, step) / checksums.MANIFEST).exists()


def choose_step(folder: Path, choice: str | int) -> int:
    """The step that `latest`, `best` or a number stands for. Its checkpoint is read through, and must be whole."""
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
    if fault := checksums.damage(_path(folder, step)):
        whole = [other for other in steps if other != step and not checksums.damage(_path(folder, other))]
        way_out = f"Those of steps {whole} are whole; choose one with --checkpoint." if whole else "No other is whole."
        raise UserError(f"The checkpoint of step {step} in {folder} is damaged: {fault}.\n{way_out}")
    return step


def step_to_resume(folder: Path) -> int:
    """That of the latest whole checkpoint, or 0 if none was saved. Later ones go as the run passes them."""
    faults: dict[int, str] = {}
    for step in reversed(saved_steps(folder)):
        if not (fault := checksums.damage(_path(folder, step))):
            for damaged, what in faults.items():
                log(f"The checkpoint of step {damaged} is damaged: {what}. Falling back to step {step}.", "yellow")
            return step
        faults[step] = fault
    if faults:
        raise UserError(
            f"Every checkpoint in {folder} is damaged; in that of step {max(faults)}, {faults[max(faults)]}.\n"
            "Copy the folder again, or start anew in another --workdir."
        )
    return 0


def check_base(folder: Path) -> None:
    if fault := checksums.damage(_path(folder, BASE)):
        raise UserError(f"The frozen weights in {_path(folder, BASE)} are damaged: {fault}. Copy the folder again.")


def restore(folder: Path, step: int | str, specs: dict[str, Tree], layout: Layout) -> dict[str, Tree]:
    """Reads the named parts of a checkpoint straight into their shards, whatever mesh wrote them."""
    if hosts.count() > 1:
        sums = (_path(folder, step) / checksums.MANIFEST).read_bytes() if _has_checksums(folder, step) else b""
        hosts.check_agreed({f"the checksum of checkpoint {step}": zlib.crc32(sums)})
    try:
        arrays = ocp.load_checkpointables(_path(folder, step), jax.tree.map(layout.stored, specs))
    except Exception as error:  # orbax and tensorstore raise many kinds
        raise UserError(
            f"The checkpoint {_path(folder, step)} cannot be read: {summary(error)}\n"
            "It must belong with the config.json beside it."
        ) from error
    return layout.to_placed(arrays, specs)


class Saver:
    """Saves in the background, and keeps the latest `keep` checkpoints and the best by the live `val_losses`."""

    def __init__(self, folder: Path, layout: Layout, keep: int, val_losses: dict[int, float]) -> None:
        self._folder, self._layout, self._keep, self._val_losses = folder, layout, keep, val_losses
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._writing: concurrent.futures.Future | None = None

    def save(self, step: int | str, arrays: dict[str, Tree], specs: dict[str, Tree]) -> None:
        """Returns once the arrays are copied off the devices. It waits for the save before."""
        self.check(wait=True)
        with self._reported():
            if hosts.is_first():
                _path(self._folder).mkdir(parents=True, exist_ok=True)
                _empty(self._folder, step)
            stored, context = self._layout.to_stored(arrays, specs), ocp.Context()
            context.array.saving.use_compression = False  # on floats it saves a twelfth, in twice the time
            with context:
                response = ocp.save_checkpointables_async(_path(self._folder, step), stored)
        self._writing = self._thread.submit(self._finish, step, response, dict(self._val_losses))

    def check(self, wait: bool = False) -> None:
        """Raises the failure of the save in the background, if it has failed."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            with self._reported():
                writing.result()

    def close(self) -> None:
        with self._thread:
            self.check(wait=True)

    def _finish(self, step: int | str, response: Any, val_losses: dict[int, float]) -> None:
        response.result()
        if hosts.is_first():
            _flush(_path(self._folder, step))
            checksums.write(_path(self._folder, step))
            _path(self._folder, f"{step}{PARTIAL}").unlink()
            last = 0 if step == BASE else int(step)
            steps = [other for other in saved_steps(self._folder) if other <= last]  # any later one is damaged
            for old in set(steps[: -self._keep]) - {best_step(val_losses, steps)}:
                _empty(self._folder, old)
                _path(self._folder, f"{old}{PARTIAL}").unlink()

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UserError(
                f"A checkpoint could not be written to {self._folder}: {summary(error)}\n"
                f"Those of steps {saved_steps(self._folder)} are whole. Mend the cause, then run the same command."
            ) from error


def clear_unfinished(folder: Path) -> None:
    """For the holder of the folder's lock."""
    for name in _names(folder):
        if name.endswith(PARTIAL) and (step := name.removesuffix(PARTIAL)).isdecimal():
            if not _has_checksums(folder, step):
                _empty(folder, int(step))
            _path(folder, name).unlink()


def _empty(folder: Path, step: int | str) -> None:
    """Leaves the step with no checkpoint, and marked as partial."""
    _path(folder, f"{step}{PARTIAL}").write_text("")
    (_path(folder, step) / checksums.MANIFEST).unlink(missing_ok=True)
    for name in _names(folder):
        if name == str(step) or name.startswith(f"{step}.orbax"):  # the latter is orbax's draft
            _path(folder, name).rmtree()


def _flush(checkpoint: epath.Path) -> None:
    """An older checkpoint is deleted next, so this one must outlive a loss of power."""
    if not is_remote(checkpoint):
        for file in Path(checkpoint).rglob("*"):
            os.fsync(descriptor := os.open(file, os.O_RDONLY))
            os.close(descriptor)
