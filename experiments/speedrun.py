"""The fastest recipe here to a given loss. `model.layers` is its one size: 12 is as large as GPT-2 small."""

from jaxgpt.config import Config, Muon, Train, presets


def get_config() -> Config:
    return Config(model=presets.fast_model(layers=12), train=Train(epochs=1), optimizer=Muon())
