"""Times the training step beside the PyTorch baseline, on the CPU or one GPU.

    python benchmarks/step.py                            # GPT-2 small
    python benchmarks/step.py --config=char_cpu --data=shakespeare.txt

jaxgpt runs through its command line, and its speed is read from metrics.jsonl, so data and logging count.
The sides take turns, each in a process of its own, on the same batches. Each is reported at its best batch.
"""

import contextlib
import statistics
import sys
from importlib.metadata import version

from absl import app, flags
from machine import accelerator, apart, processor, use_one_device
from training import time_jaxgpt

from jaxgpt.config import Config, load_experiment, override

CONFIG = flags.DEFINE_string("config", "gpt2_small", "The experiment.")
DATA = flags.DEFINE_string("data", None, "The data.source. Default: the built-in corpus.")
BATCHES = flags.DEFINE_list("batches", None, "Default: the experiment's; or 32,64 on GPU and 1,2 on CPU.")
STEPS = flags.DEFINE_integer("steps", None, "Updates in one timing. Default: 20 on GPU; on CPU, suits the model.")
TIMINGS = flags.DEFINE_integer("timings", 3, "Timings in one turn, after one that warms up.")
ROUNDS = flags.DEFINE_integer("rounds", 2, "Turns for each side and batch.")


def time_baseline(config: Config, timings: int, steps: int) -> dict:
    from torch_gpt import time_steps

    from jaxgpt.data.batches import prefetched
    from jaxgpt.data.corpus import open_corpus

    train = config.train
    with contextlib.ExitStack() as drafts:
        batches = open_corpus(config.data, drafts).feed(train.length).training(train.batch, train.seed, train.steps)
    return time_steps(config, prefetched(batches), timings, steps)


def main(argv: list[str]) -> None:
    use_one_device()
    gpu = apart(accelerator)
    config = override(load_experiment(CONFIG.value), {"data.source": DATA.value})
    batches = BATCHES.value or ([config.train.batch] if config.train.batch else [32, 64] if gpu else [1, 2])
    steps = STEPS.value or (20 if gpu else 100 if config.model.width <= 256 else 2)

    speeds: dict[tuple[str, int], list[float]] = {}
    memory = {}
    for batch in list(map(int, batches)) * ROUNDS.value:
        print(f"Timing a batch of {batch}", file=sys.stderr)
        ours, resolved = time_jaxgpt(
            CONFIG.value, {"data.source": DATA.value, "train.batch": batch}, TIMINGS.value + 1, steps
        )
        theirs = apart(time_baseline, resolved, TIMINGS.value + 1, steps)
        if gpu and theirs["peak_memory"] is None:
            sys.exit("JAX found a GPU and PyTorch did not. Install a CUDA build of PyTorch.")
        for side, result in (("jaxgpt", ours), ("PyTorch", theirs)):
            speeds.setdefault((side, batch), []).extend(result["speeds"][1:])
            memory[side, batch] = result["peak_memory"]

    print(f"{CONFIG.value} on {gpu or processor()}; jax {version('jax')}, torch {theirs['version']}")
    print(f"{'':8}{'batch':>6}{'tokens/s':>11}{'range':>22}{'MFU':>6}{'peak GiB':>10}")
    best: dict[str, float] = {}
    for (side, batch), values in sorted(speeds.items()):
        median = statistics.median(values)
        best[side] = max(median, best.get(side, 0))
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        mfu = f"{median * ours['mfu_per_speed']:.0%}" if ours["mfu_per_speed"] else "-"
        peak = f"{memory[side, batch] / 2**30:.1f}" if memory[side, batch] else "-"
        print(f"{side:8}{batch:>6}{median:>11,.0f}{spread:>22}{mfu:>6}{peak:>10}")
    print(f"jaxgpt is {best['jaxgpt'] / best['PyTorch']:.2f}× the baseline.")


if __name__ == "__main__":
    app.run(main)
