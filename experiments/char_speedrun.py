"""The speedrun recipe for characters on a CPU. On Tiny Shakespeare it reaches char_cpu's loss in seconds."""

from dataclasses import replace

from jaxgpt.config import Config, Data, MultiHead, Muon, Train, presets


def get_config() -> Config:
    model = replace(presets.fast_model(layers=1), width=64, context=32, hashed_order=3, hashed_rows=4096)
    return Config(
        model=replace(model, attention=MultiHead(qk_norm=True)),
        data=Data(tokenizer="chars"),
        train=Train(steps=120, batch=64, eval_tokens=131_072, log_every=20),
        optimizer=Muon(),
    )
