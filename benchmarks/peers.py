"""nanochat and llm.c, run from checkouts of your own."""

import functools
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from machine import apart
from training import Run

from jaxgpt.config import Config

NANOCHAT_BATCH = 524_288  # tokens, at which its rates are given


def run_baseline(config: Config) -> Run:
    return apart(_in_torch, None, config)


def run_nanochat(checkout: str, config: Config) -> Run:
    return apart(_in_torch, checkout, config)


def _in_torch(checkout: str | None, config: Config) -> Run:
    from torch_gpt import baseline
    from torch_training import train_peer

    return train_peer(functools.partial(_nanochat, checkout) if checkout else baseline, config)


def _nanochat(checkout: str, config: Config) -> object:
    """Its own model and optimizer. `optimizer.lr` is its Muon's rate, and its other rates keep their ratios to that."""
    sys.path.insert(0, checkout)
    import torch
    from nanochat.gpt import GPT, GPTConfig
    from torch_training import DEVICE, ON_GPU, Trainee

    size, steps, peak = config.model.resolved(), config.train.steps, config.optimizer.lr
    model = GPT(GPTConfig(size.context, size.vocab, size.layers, size.heads, size.heads, size.width)).to(DEVICE)
    model.init_weights()
    decay = 0.28 * math.sqrt(config.train.batch * size.context / NANOCHAT_BATCH)
    optimizer = model.setup_optimizer(0.4 * peak, 15 * peak, peak, decay, 25 * peak)

    def update(step: int, rate: float) -> None:
        rise = min(400, 0.35 * steps)
        momentum = np.interp(step, [0, rise, 0.35 * steps, steps], [0.85, 0.85 + 0.12 * rise / 400, 0.97, 0.9])
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * rate / peak
            if group["kind"] == "muon":
                group |= {
                    "momentum": float(momentum),
                    "weight_decay": decay * math.cos(math.pi / 2 * step / steps) ** 2,
                }
        optimizer.step()
        model.zero_grad()

    return Trainee(torch.compile(model, dynamic=False) if ON_GPU else model, update)


def time_llm_c(checkout: str, batch: int, steps: int) -> list[float]:
    """Tokens a second in each step of GPT-2 small. Its train_gpt2cu must be built already, with cuDNN."""
    with tempfile.TemporaryDirectory() as folder:
        ids = np.random.default_rng(0).integers(50_257, size=(steps + 2) * batch * 1024).astype("<u2")
        header = np.pad(np.array([20240520, 1, len(ids)], "<i4"), (0, 253))
        (tokens := Path(folder, "tokens.bin")).write_bytes(header.tobytes() + ids.tobytes())
        flags = {"i": tokens, "j": tokens, "e": "d12", "b": batch, "t": 1024, "x": steps, "v": steps, "m": 1, "s": 0}
        words = ["./train_gpt2cu", *(word for name, value in flags.items() for word in (f"-{name}", str(value)))]
        output = subprocess.run(words, cwd=checkout, capture_output=True, text=True, check=True).stdout
    return [batch * 1024 / float(ms) * 1000 for ms in re.findall(r"\| ([\d.]+) ms \|", output)][5:]
