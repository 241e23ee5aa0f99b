"""GPT-2 medium, 355M parameters, for one pass over the data."""

from jaxgpt.config import Config, presets


def get_config() -> Config:
    return presets.gpt2("medium")
