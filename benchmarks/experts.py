"""Times the training step with no experts, 8 and 32, at one active size, on the CPU or one GPU.

    python benchmarks/experts.py

The model is moe_small, cut down on a CPU. It runs through the command line, and the variants take turns.
"""

import statistics
import sys
from importlib.metadata import version

from absl import app, flags
from machine import accelerator, apart, processor, use_one_device
from training import time_jaxgpt

CHANGES = flags.DEFINE_list("changes", [], "More fields, as in model.width=768,model.layers=2.")
ROUNDS = flags.DEFINE_integer("rounds", 2, "Turns for each variant.")

ON_CPU = {"model.layers": 2, "model.width": 256, "model.heads": 4, "model.context": 256, "train.batch": 16}
ON_CPU |= {"data.tokenizer": "bytes"}  # so that the head does not hide the experts
VARIANTS = {
    "dense": {"model.mlp": "swiglu"},
    "4 of 8 experts": {"model.mlp.count": 8, "model.mlp.dense_at": None},
    "4 of 32 experts": {"model.mlp.count": 32, "model.mlp.dense_at": None},
}


def main(argv: list[str]) -> None:
    use_one_device()
    gpu = apart(accelerator)
    shared = ({"train.batch": 32} if gpu else ON_CPU) | dict(change.split("=", 1) for change in CHANGES.value)
    speeds: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for name in list(VARIANTS) * ROUNDS.value:
        print(f"Timing {name}", file=sys.stderr)
        speeds[name] += time_jaxgpt("moe_small", shared | VARIANTS[name], 4, 20 if gpu else 4)[0]["speeds"][1:]

    print(f"moe_small on {gpu or processor()}; jax {version('jax')}")
    dense, few, many = map(statistics.median, speeds.values())
    for name, values in speeds.items():
        print(f"{name:<16}{statistics.median(values):>10,.0f} tokens/s ({min(values):,.0f} to {max(values):,.0f})")
    print(
        f"A step with 32 takes {few / many:.2f}× one with 8, and runs at {many / dense:.2f}× the dense model's speed."
    )


if __name__ == "__main__":
    app.run(main)
