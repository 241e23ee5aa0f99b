"""The published sizes of GPT-2 and GPT-3, with their batches and rates, and the model that trains fastest."""

import functools
from typing import Any

from jaxgpt.config.layers import Mlp, MultiHead, RmsNorm, Rotary
from jaxgpt.config.models import Transformer
from jaxgpt.config.schema import AdamW, Config, Train

# Layers, width, heads, tokens an update, peak rate. GPT-3's paper prints 24 heads for 1.3B and a width of 5140 for
# 13B, and neither fits its heads of 128. The larger GPT-2s take the batch and rate of the nearest GPT-3.
GPT2 = {
    "small": (12, 768, 12, 2**19, 6e-4),
    "medium": (24, 1024, 16, 2**19, 3e-4),
    "large": (36, 1280, 20, 2**19, 2.5e-4),
    "xl": (48, 1600, 25, 2**20, 2e-4),
}
GPT3 = {
    "125m": (12, 768, 12, 2**19, 6e-4),
    "350m": (24, 1024, 16, 2**19, 3e-4),
    "760m": (24, 1536, 16, 2**19, 2.5e-4),
    "1.3b": (24, 2048, 16, 2**20, 2e-4),
    "2.7b": (32, 2560, 32, 2**20, 1.6e-4),
    "6.7b": (32, 4096, 32, 2**21, 1.2e-4),
    "13b": (40, 5120, 40, 2**21, 1e-4),
    "175b": (96, 12288, 96, 3 * 2**20, 0.6e-4),
}


def gpt2(size: str) -> Config:
    """With llm.c's schedule: 700 of 19,560 updates warm up, and the cosine ends at zero."""
    return _config(*GPT2[size], context=1024, warmup=700 / 19_560, floor=0.0)


def gpt3(size: str) -> Config:
    """Every layer is dense: the paper alternates banded ones, but gives no band. `attention.windows` makes them."""
    return _config(*GPT3[size], context=2048, warmup=0.01, floor=0.1)


def fast_model(layers: int) -> Transformer:
    """The width, the heads and the size of the first weights follow from the layers."""
    derived: dict[str, Any] = {"width": None, "heads": None, "init_std": None}
    return Transformer(
        layers=layers,
        attention=MultiHead(qk_norm=True, windows=(256, 256, 256, 0), value_tables=(0, 0, 0, 1)),
        mlp=Mlp(activation="relu2"),
        norm=RmsNorm(learned=False),
        positions=Rotary(),
        bias=False,
        tied=False,
        zero_outputs=True,
        embedding_norm=True,
        shortcuts=True,
        logit_cap=15.0,
        **derived,
    )


def _config(
    layers: int, width: int, heads: int, batch: int, lr: float, *, context: int, warmup: float, floor: float
) -> Config:
    return Config(
        model=Transformer(layers=layers, width=width, heads=heads, context=context),
        train=Train(batch_tokens=batch),
        optimizer=AdamW(lr=lr, warmup=warmup, floor=floor),
    )


PRESETS = {f"gpt3_{size}": functools.partial(gpt3, size) for size in GPT3}
