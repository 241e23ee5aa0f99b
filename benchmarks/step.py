"""Times the training step beside the PyTorch baseline, on the CPU or one GPU.

    python benchmarks/step.py                            # GPT-2 small
    python benchmarks/step.py --config=char_cpu --data=shakespeare.txt

jaxgpt runs through its command line, and its speed is read from metrics.jsonl, so data and logging count.
The sides take turns, each in a process of its own, on the same batches. Each is reported at its best batch.
"""

import collections
import statistics
import sys

from absl import app, flags
from machine import accelerator, apart, hardware, report, use_one_device
from peers import run_baseline, time_llm_c
from training import run_jaxgpt, timings

from jaxgpt.config import load_experiment

CONFIG = flags.DEFINE_string("config", "gpt2_small", "The experiment.")
DATA = flags.DEFINE_string("data", None, "The data.source. Default: the built-in corpus.")
BATCHES = flags.DEFINE_list("batches", None, "Default: the experiment's; or 32,64 on GPU and 1,2 on CPU.")
STEPS = flags.DEFINE_integer("steps", None, "Updates in one timing. Default: 20 on GPU; on CPU, suits the model.")
TIMINGS = flags.DEFINE_integer("timings", 3, "Timings in one turn, after one that warms up.")
ROUNDS = flags.DEFINE_integer("rounds", 2, "Turns for each side and batch.")
PEER = flags.DEFINE_string("peer", None, "A built checkout of llm.c, to time too.")


def main(argv: list[str]) -> None:
    use_one_device()
    gpu, config = apart(accelerator), load_experiment(CONFIG.value)
    batches = BATCHES.value or ([config.train.batch] if config.train.batch else [32, 64] if gpu else [1, 2])
    steps = STEPS.value or (20 if gpu else 100 if config.model.resolved().width <= 256 else 2)

    speeds: dict[str, dict[int, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    memory = {}
    for batch in list(map(int, batches)) * ROUNDS.value:
        print(f"Timing a batch of {batch}", file=sys.stderr)
        changes = {"data.source": DATA.value, "train.batch": batch} | timings(TIMINGS.value, steps)
        ours = run_jaxgpt(CONFIG.value, changes)
        theirs = run_baseline(ours.config)
        if gpu and theirs.peak_memory is None:
            sys.exit("JAX found a GPU and PyTorch did not. Install a CUDA build of PyTorch.")
        for side, run in (("jaxgpt", ours), ("PyTorch", theirs)):
            speeds[side][batch] += run.steady_speeds
            memory[side, batch] = run.peak_memory
        if PEER.value:
            speeds["llm.c"][batch] += time_llm_c(PEER.value, batch, 5 + TIMINGS.value * steps)

    best = {side: max(tried, key=lambda batch: statistics.median(tried[batch])) for side, tried in speeds.items()}
    print(f"{CONFIG.value} on {hardware(gpu)}")
    report("tokens/s", {f"{side}, batch {batch}": speeds[side][batch] for side, batch in best.items()})
    for side, batch in best.items() if gpu else ():
        peak = f", {memory[side, batch] / 2**30:.1f} GiB" if (side, batch) in memory else ""
        print(f"{side}: MFU {statistics.median(speeds[side][batch]) * ours.mfu_per_speed:.0%}{peak}")


if __name__ == "__main__":
    app.run(main)
