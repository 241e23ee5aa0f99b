"""GPT-2 small, 124M parameters, for one pass over the data with llm.c's recipe.

The batch is left to suit the data: from 262M tokens on it is the recipe's 512 × 1024, and on less it is smaller.
"""

from jaxgpt.config import AdamW, Config, Data, Mlp, Model, Train


def get_config() -> Config:
    return Config(
        model=Model(layers=12, width=768, heads=12, context=1024, mlp=Mlp(activation="gelu_tanh")),
        data=Data(tokenizer="gpt2"),
        train=Train(epochs=1),
        optimizer=AdamW(lr=6e-4, warmup=700 / 19_560, floor=0.0, beta1=0.9, beta2=0.95, weight_decay=0.1, clip=1.0),
    )
