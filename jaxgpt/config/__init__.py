"""Configs: frozen dataclasses, their JSON form, overrides and experiment files."""

from jaxgpt.config.codec import from_dict, override, to_dict
from jaxgpt.config.experiments import load_experiment
from jaxgpt.config.schema import (
    AdamW,
    Attention,
    Config,
    Data,
    FeedForward,
    LayerNorm,
    Learned,
    Mesh,
    Mlp,
    Model,
    MultiHead,
    Norm,
    Optimizer,
    Positions,
    RmsNorm,
    Rotary,
    SwiGlu,
    Train,
)

__all__ = [
    "AdamW",
    "Attention",
    "Config",
    "Data",
    "FeedForward",
    "LayerNorm",
    "Learned",
    "Mesh",
    "Mlp",
    "Model",
    "MultiHead",
    "Norm",
    "Optimizer",
    "Positions",
    "RmsNorm",
    "Rotary",
    "SwiGlu",
    "Train",
    "from_dict",
    "load_experiment",
    "override",
    "to_dict",
]
