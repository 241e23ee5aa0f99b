import dataclasses
import json

import pytest

from jaxgpt.config import (
    Attention,
    Config,
    Mlp,
    Ngram,
    Rotary,
    SwiGlu,
    Transformer,
    from_dict,
    load_experiment,
    override,
    to_dict,
)
from jaxgpt.config.experiments import shipped_experiments
from jaxgpt.errors import UserError


@pytest.mark.parametrize("name", shipped_experiments())
def test_shipped_experiments_survive_json(name):
    config = load_experiment(name)
    assert from_dict(json.loads(json.dumps(to_dict(config)))) == config
    assert load_experiment(str(shipped_experiments()[name])) == config


def test_configs_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().model.width = 1


def test_text_takes_the_type_of_its_field():
    changes = {"optimizer.lr": "3e-4", "model.bias": "false", "train.steps": "12", "optimizer.clip": "None"}
    config = override(Config(), changes | {"model.mlp.activation": "relu", "data.source": "123"})
    assert (config.optimizer.lr, config.train.steps, config.optimizer.clip) == (0.0003, 12, None)
    assert config.model.bias is False
    assert (config.model.mlp, config.data.source) == (Mlp(activation="relu"), "123")


def test_a_variant_is_swapped_by_name_and_keeps_the_fields_that_both_have():
    wide = Config(model=Transformer(mlp=Mlp(width=100)))
    assert override(wide, {"model.mlp": "swiglu"}).model.mlp == SwiGlu(width=100)
    assert override(wide, {"model.positions.base": "50", "model.positions.kind": "rotary"}).model.positions == Rotary(
        base=50
    )


def test_lists_and_kinds_of_model_from_the_command_line():
    banded = override(Config(), {"model.layers": "3", "model.attention.windows": "256,0"})
    assert banded.model.resolved().attention.windows == (256, 0, 256)
    assert override(banded, {"model.attention.windows": "None"}).model.attention.windows == ()
    counted = override(load_experiment("bigram"), {"model": "ngram", "model.order": "2", "model.smoothing": "none"})
    assert counted.model == Ngram(order=2, smoothing=None, context=64)


def test_epochs_replace_the_experiments_steps_but_not_the_users():
    tiny = load_experiment("tiny")
    assert override(tiny, {"train.epochs": "2"}).train.steps is None
    assert override(tiny, {"train.steps": "7", "train.epochs": "2"}).train.steps == 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.stpes": "1"}, "Did you mean steps"),
        ({"optimizer.lerning_rate": "1"}, "no config field optimizer.lerning_rate.*lr"),
        ({"train.lr": "1"}, "Did you mean optimizer.lr"),
        ({"modle.foo": "1"}, "Did you mean model"),
        ({"model.width.x": "1"}, "no config field model.width.x"),
        ({"train": "1"}, "group of fields"),
        ({"model": "ngrm"}, "Did you mean ngram"),
        ({"model.mlp": "experts", "model.mlp.active": "33"}, "active=33 is more active experts.*count=32"),
        ({"model.mlp": "experts", "model.mlp.groups": "5"}, "groups=5 does not divide model.mlp.count=32"),
        ({"model.mlp": "experts", "model.mlp.active_groups": "2"}, "more groups than there are"),
        ({"model.mlp": "experts", "model.mlp.groups": "16", "model.mlp.active_groups": "1"}, "than the 2 experts"),
        ({"model.attention": "latent", "model.positions": "yarn", "model.attention.rotary_size": "7"}, "rotary_size"),
        ({"model.mlp": "experts", "model.mlp.dense_at": "12"}, "the layers are 0 to 11"),
        ({"model.attention.windows": "4,-1"}, "windows.1 cannot be '-1'"),
        ({"model.layers": "many"}, "model.layers cannot be 'many'.*integer"),
        ({"model.layers": "2.5"}, "model.layers"),
        ({"model.layers": "None"}, "model.layers"),
        ({"train.batch": "0"}, "train.batch.*greater than 0"),
        ({"optimizer.lr": "nan"}, "optimizer.lr.*finite"),
        ({"optimizer.warmup": "100"}, "optimizer.warmup"),
        ({"model.mlp.activation": "swish"}, "model.mlp.activation.*gelu_tanh"),
        ({"model.mlp.kind": "mpl"}, "mlp"),
        ({"model.heads": "7"}, "model.heads=7 does not divide model.width=768; try 6 or 8"),
        ({"model.attention.key_heads": "5"}, "key_heads=5 does not divide model.heads=12; try 4 or 6"),
        ({"model.positions": "rotary", "model.attention.head_size": "7"}, "must be even, not 7"),
        ({"train.length": "2000"}, "past model.context=1024"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        override(Config(), changes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "def get_config():\n    return Config(model=Transformer(widht=3))",
            "line 3: Transformer has no field widht. Did you mean width",
        ),
        ("def get_config():\n    return 1 / 0", "line 3: ZeroDivisionError"),
        ("def get_config(:", "SyntaxError"),
        ("config = Config()", "must define get_config"),
    ],
)
def test_faults_in_an_experiment_file(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"from jaxgpt.config import Config, Transformer\n{body}\n")
    with pytest.raises(UserError, match=message):
        load_experiment(str(tmp_path / "mine.py"))


def test_a_variant_is_stored_by_name_and_an_unknown_one_names_its_module():
    class Windowed(Attention, kind="test_windowed"):
        window: int = 4

    config = Config(model=Transformer(attention=Windowed(window=9)))
    stored = to_dict(config)
    assert from_dict(stored) == config
    del Attention.kinds["test_windowed"]
    with pytest.raises(UserError, match=r"test_windowed.*Import tests\.test_config"):
        from_dict(stored)
