"""GPT-2 small, 124M parameters, for one pass over the data with llm.c's recipe.

The batch is left to suit the data: from 262M tokens on it is the recipe's 512 × 1024, and on less it is smaller.
"""

from jaxgpt.config import Config, presets


def get_config() -> Config:
    return presets.gpt2("small")
