"""GPT-2 large, 774M parameters, for one pass over the data."""

from jaxgpt.config import Config, presets


def get_config() -> Config:
    return presets.gpt2("large")
