"""`loss.png`."""

from pathlib import Path

from jaxgpt.runs.folder import PLOT
from jaxgpt.runs.metrics import read_metrics, series


def plot_loss(folder: Path) -> None:
    from matplotlib.figure import Figure  # slow, and needed only at the end of a run
    from matplotlib.ticker import MaxNLocator

    lines = read_metrics(folder)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        if values := series(lines, name):
            label += f", last {list(values.values())[-1]:.3f}"
            axes.plot(list(values), list(values.values()), style, label=label, linewidth=1.2, markersize=4)
    axes.set_title(folder.resolve().name, parse_math=False)
    axes.set(xlabel="step", ylabel="loss (nats a token)", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    with (folder / PLOT).open("wb") as file:
        figure.savefig(file, format="png", dpi=130)
