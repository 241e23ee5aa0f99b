"""Loss curves: a run's `loss.png`, and several runs in one picture."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxgpt.errors import UserError, suggest
from jaxgpt.runs.folder import METRICS, PLOT
from jaxgpt.runs.metrics import Line, read_metrics, series

AXES = {"step": "step", "tokens": "tokens", "seconds": "seconds of training"}
FORMATS = ("png", "svg", "pdf")


def plot_loss(folder: Path) -> None:
    plot_runs([folder], folder / PLOT)


def plot_runs(folders: Sequence[Path], out: Path, by: str = "step") -> dict[str, dict[str, float]]:
    """Gives each run's last losses, by its name in the legend."""
    if by not in AXES:
        raise UserError(f"Runs cannot be compared by {by!r}. {suggest(by, AXES)}")
    if (kind := out.suffix.lower().lstrip(".")) not in FORMATS:
        raise UserError(f"{out} must end in .png, .svg or .pdf.")
    runs = dict(zip(_names(folders), map(read_metrics, folders), strict=True))
    for folder, lines in zip(folders, runs.values(), strict=False):
        if not series(lines, "loss"):
            raise UserError(f"{folder} has no {METRICS} with a loss in it. Name run folders, as in runs/*.")

    from matplotlib.figure import Figure  # slow, and needed only at the end of a run
    from matplotlib.ticker import EngFormatter, MaxNLocator

    figure, alone, last = Figure(figsize=(7, 4.2), layout="constrained"), len(runs) == 1, {}
    axes = figure.subplots()
    for n, (name, lines) in enumerate(runs.items()):
        curves = {key: values for key in ("loss", "val_loss") if (values := series(lines, key))}
        last[name] = {key: values[max(values)] for key, values in curves.items()}
        for key, values in curves.items():
            is_main, side = key == list(curves)[-1], "validation" if key == "val_loss" else "training"
            label = f"{side}, last" if alone else f"{name}: {side}".replace("$", r"\$")
            axes.plot(
                _places(lines, list(values), by), list(values.values()), "o-" if key == "val_loss" else "-",
                color=f"C{int(key == 'val_loss') if alone else n}", alpha=1 if alone or is_main else 0.3, linewidth=1.2,
                markersize=4, label=f" {label} {last[name][key]:.3f}" if alone or is_main else None,
            )  # fmt: skip
    if not alone:
        _zoom(axes)
    axes.set_title(next(iter(runs)) * alone, parse_math=False)
    axes.set(xlabel=AXES[by], ylabel="loss (nats a token)", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=by != "seconds", steps=[1, 2, 5, 10]))
    if by == "tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, title=None if alone else "faint lines: training")
    with out.open("wb") as file:
        figure.savefig(file, format=kind, dpi=130)
    return last


def _zoom(axes: Any) -> None:
    """Runs differ by far less than their first steps fall, so those may leave the top of the picture."""
    later = np.concatenate([y[x >= x[-1] / 10] for x, y in (line.get_xydata().T for line in axes.lines)])
    if (later := later[np.isfinite(later)]).size and (span := np.ptp(later)):
        axes.set_ylim(axes.dataLim.y0 - 0.05 * span, later.max() + 0.25 * span)


def _names(folders: Sequence[Path]) -> list[str]:
    """Their paths below the folder that they share."""
    paths = [os.fspath(folder.resolve()) for folder in folders]
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def _places(lines: list[Line], steps: list[int], by: str) -> np.ndarray:
    """Seconds leave out validation and saves, and count the first step, which warms up, as a usual one."""
    tokens, speeds = series(lines, "tokens"), list(series(lines, "tokens_per_s").values())
    totals = np.array([0, *tokens.values()], float)
    if by == "seconds":
        totals[1:] = np.cumsum(np.diff(totals) / [statistics.median(speeds), *speeds[1:]])
    return np.array(steps) if by == "step" else np.interp(steps, [0, *tokens], totals)
