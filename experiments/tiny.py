"""A first model, in a minute or two on a laptop. It reads bytes, so it needs no download."""

from jaxgpt.config import AdamW, Config, Data, Mlp, Train, Transformer


def get_config() -> Config:
    return Config(
        model=Transformer(layers=3, width=128, heads=4, context=64, bias=False, mlp=Mlp(activation="relu")),
        data=Data(tokenizer="bytes"),
        train=Train(steps=1500, batch=16, eval_tokens=32_768, log_every=25, eval_every=300),
        optimizer=AdamW(lr=3e-3, beta2=0.99),
    )
