"""What each option of the speedrun recipe gains: the loss with it left out, and the time that this is worth.

    python benchmarks/recipe.py --data='books/train_*.parquet'

On a CPU the model, the vocabulary and the run are cut down. The whole recipe also runs for half and twice the steps,
which gives the time that it needs for any loss. Here it has every option, hashed bigrams too.
"""

import sys

import numpy as np
from absl import app, flags
from machine import accelerator, apart, hardware, use_one_device
from training import Run, run_jaxgpt

DATA = flags.DEFINE_string("data", None, "The data.source.", required=True)
STEPS = flags.DEFINE_integer("steps", None, "Default: 200 on a CPU, and 400 on a GPU.")

ON_CPU = {"model.layers": 4, "model.width": 128, "model.context": 512, "model.attention.windows": "128,128,128,0"}
ON_CPU |= {"data.tokenizer": "bpe:4096", "train.batch": 4, "train.eval_tokens": 40_000}
LEFT_OUT: dict[str, dict[str, object]] = {
    "Muon": {"optimizer": "adamw", "optimizer.lr": 4e-3, "optimizer.hold": 0.35, "optimizer.decay": "linear"},
    "the flat-then-linear schedule": {"optimizer.hold": 0, "optimizer.decay": "cosine"},
    "hashed bigrams": {"model.hashed_order": 1},
    "value tables": {"model.attention.value_tables": None},
    "windows": {"model.attention.windows": None},
    "QK-norm": {"model.attention.qk_norm": False},
    "ReLU²": {"model.mlp.activation": "gelu_tanh"},
    "zero outputs": {"model.zero_outputs": False},
    "the embedding's norm": {"model.embedding_norm": False},
    "shortcuts": {"model.shortcuts": False},
    "the logit cap": {"model.logit_cap": None},
    "nothing, with another seed": {"train.seed": 1},
}


def main(argv: list[str]) -> None:
    use_one_device()
    gpu = apart(accelerator)
    steps = STEPS.value or (400 if gpu else 200)

    def run(name: str, changes: dict[str, object], steps: int) -> Run:
        print(f"Training {name}", file=sys.stderr)
        shared = {"data.source": DATA.value, "train.steps": steps, "train.eval_every": steps, "model.hashed_order": 2}
        return run_jaxgpt("speedrun", ({"train.batch": 16} if gpu else ON_CPU) | shared | changes)

    whole = [run(f"the whole recipe for {n} steps", {}, n) for n in (2 * steps, steps, steps // 2)]
    losses, logs = [run.loss for run in whole], np.log([run.seconds() for run in whole])
    print(f"{hardware(gpu)}\n{'Left out':<32}loss   seconds  time for that loss, beside the whole recipe")
    print(f"{'nothing':<32}{whole[1].loss:.3f}  {whole[1].seconds():7.1f}")
    for name, changes in LEFT_OUT.items():
        cut = run(f"without {name}", changes, steps)
        ratio = cut.seconds() / np.exp(np.interp(cut.loss, losses, logs))
        print(
            f"{name:<32}{cut.loss:.3f}  {cut.seconds():7.1f}  {'over ' * (cut.loss > losses[-1])}{ratio:.2f}×",
            flush=True,
        )


if __name__ == "__main__":
    app.run(main)
