"""Every config field. A field left at None is worked out after the overrides, when a run starts."""

import dataclasses
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from jaxgpt.config.sections import Section, Variant, any_kind_of
from jaxgpt.errors import UserError, nearest_divisors

Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Steps = Annotated[int, Field(gt=0, lt=2**31)]


class Attention(Variant):
    """How a token reads the tokens before it."""


class MultiHead(Attention, kind="multi_head"):
    key_heads: PositiveInt | None = None  # as many as the heads; fewer is grouped-query attention
    head_size: PositiveInt | None = None  # the width over the heads
    qk_norm: bool = False  # the model's norm on each head's queries and keys
    qkv_bias: bool | None = None  # model.bias
    out_bias: bool | None = None  # model.bias
    dropout: BelowOne = 0.0  # on the attention weights; fused kernels have none, so it takes the reference path

    def resolved(self, model: "Model") -> Self:
        if not self.head_size and model.width % model.heads:
            raise UserError(
                f"model.heads={model.heads} does not divide model.width={model.width}; "
                f"try {nearest_divisors(model.width, model.heads)} heads."
            )
        if self.key_heads and model.heads % self.key_heads:
            raise UserError(
                f"model.attention.key_heads={self.key_heads} does not divide model.heads={model.heads}; "
                f"try {nearest_divisors(model.heads, self.key_heads)}."
            )
        return self.filled(
            key_heads=model.heads, head_size=model.width // model.heads, qkv_bias=model.bias, out_bias=model.bias
        )


class FeedForward(Variant):
    """What is done to each token alone."""


class Mlp(FeedForward, kind="mlp"):
    activation: Literal["gelu", "gelu_tanh", "gelu_sigmoid", "relu"] = "gelu_tanh"
    width: PositiveInt | None = None  # four times the model's

    def resolved(self, model: "Model") -> Self:
        return self.filled(width=4 * model.width)


class SwiGlu(FeedForward, kind="swiglu"):
    width: PositiveInt | None = None  # 8/3 of the model's, up to a multiple of 64: as many weights as an Mlp

    def resolved(self, model: "Model") -> Self:
        return self.filled(width=math.ceil(8 * model.width / 3 / 64) * 64)


class Norm(Variant):
    """How a token's vector is brought to a standard size."""


class LayerNorm(Norm, kind="layer_norm"):
    epsilon: PositiveFloat = 1e-5


class RmsNorm(Norm, kind="rms_norm"):
    epsilon: PositiveFloat = 1e-5


class Positions(Variant):
    """How a token knows where it stands."""


class Learned(Positions, kind="learned"):
    pass


class Rotary(Positions, kind="rotary"):
    base: PositiveFloat = 10_000.0
    # Llama 3's scaling slows the waves that turn less than `low_turns` times in the original context by `stretch`,
    # leaves those that turn more than `high_turns` times, and blends between.
    stretch: PositiveFloat = 1.0
    low_turns: PositiveFloat = 1.0
    high_turns: PositiveFloat = 4.0
    original_context: PositiveInt = 8192

    def resolved(self, model: "Model") -> Self:
        if model.head_size % 2:
            raise UserError(f"Rotary positions turn pairs, so the head size must be even, not {model.head_size}.")
        if self.low_turns >= self.high_turns:
            raise UserError("model.positions.low_turns must be less than model.positions.high_turns.")
        return self


class Model(Section):
    layers: PositiveInt = 12
    width: PositiveInt = 768
    heads: PositiveInt = 12
    context: PositiveInt = 1024
    vocab: PositiveInt | None = None  # the tokenizer's
    attention: Annotated[Attention, any_kind_of(Attention)] = MultiHead()
    mlp: Annotated[FeedForward, any_kind_of(FeedForward)] = Mlp()
    norm: Annotated[Norm, any_kind_of(Norm)] = LayerNorm()
    positions: Annotated[Positions, any_kind_of(Positions)] = Learned()
    bias: bool = True  # in projections and LayerNorm
    tied: bool = True  # the head is the token table
    dropout: BelowOne = 0.0  # on the embeddings and on each branch's output
    init_std: PositiveFloat = 0.02
    kernels: Literal["auto", "reference"] = "auto"

    def resolved(self) -> Self:
        """With every variant's derived fields filled in. Refuses options that cannot go together."""
        variants: dict[str, Any] = {
            name: value.resolved(self) for name, value in vars(self).items() if isinstance(value, Variant)
        }
        return dataclasses.replace(self, **variants)

    @property
    def head_size(self) -> int:
        return getattr(self.attention, "head_size", None) or self.width // self.heads

    @property
    def key_heads(self) -> int:
        return getattr(self.attention, "key_heads", None) or self.heads

    @property
    def vocab_size(self) -> int:
        if self.vocab is None:
            raise ValueError("model.vocab is not set. A run takes it from the tokenizer; in your own loop, give it.")
        return self.vocab


class Data(Section):
    source: str | None = None  # the built-in corpus
    val_source: str | None = None  # a split of the source
    field: str = "text"
    val_fraction: BelowOne | None = None  # a tenth, up to 10M tokens
    tokenizer: str = "gpt2"


class Train(Section):
    steps: Steps | None = None  # from the epochs
    epochs: PositiveFloat = 1.0
    batch: PositiveInt | None = None  # suits the size of the data, up to 524,288 tokens
    length: PositiveInt | None = None  # the model's context
    micro_batch: PositiveInt | None = None  # the largest that fits
    eval_tokens: PositiveInt | None = None  # twenty batches
    seed: Seed = 0
    log_every: PositiveInt = 10
    eval_every: PositiveInt = 250
    save_every: PositiveInt = 1000
    keep: PositiveInt = 3  # the latest checkpoints, besides the best


class Optimizer(Variant):
    """A rule for updates. All share clipping and the schedule: a linear warm-up, then a cosine."""

    lr: NonNegativeFloat = 6e-4
    warmup: Fraction = 0.05  # of the steps
    floor: Fraction = 0.1  # the last rate, as a fraction of the peak
    clip: PositiveFloat | None = 1.0  # the largest gradient norm; None for no clipping


class AdamW(Optimizer, kind="adamw"):
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1  # on matrices and tables; never on norms or biases


class Mesh(Section):
    data: PositiveInt | None = None  # every device that the other axes leave
    fsdp: PositiveInt = 1
    tensor: PositiveInt = 1


class Config(Section):
    model: Model = Model()
    data: Data = Data()
    train: Train = Train()
    optimizer: Annotated[Optimizer, any_kind_of(Optimizer)] = AdamW()
    mesh: Mesh = Mesh()
