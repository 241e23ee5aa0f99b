"""Every config field. A field left at None is worked out after the overrides, when a run starts."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from jaxgpt.config.sections import Section, Variant, any_kind_of

Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Steps = Annotated[int, Field(gt=0, lt=2**31)]


class Attention(Variant):
    """How a token reads the tokens before it."""


class MultiHead(Attention, kind="multi_head"):
    dropout: BelowOne = 0.0  # on the attention weights; fused kernels have none, so it takes the reference path


class FeedForward(Variant):
    """What is done to each token alone."""


class Mlp(FeedForward, kind="mlp"):
    activation: Literal["gelu", "gelu_tanh", "gelu_sigmoid", "relu"] = "gelu_tanh"
    width: PositiveInt | None = None  # four times the model's


class Norm(Variant):
    """How a token's vector is brought to a standard size."""


class LayerNorm(Norm, kind="layer_norm"):
    epsilon: PositiveFloat = 1e-5


class Model(Section):
    layers: PositiveInt = 12
    width: PositiveInt = 768
    heads: PositiveInt = 12
    context: PositiveInt = 1024
    vocab: PositiveInt | None = None  # the tokenizer's
    attention: Annotated[Attention, any_kind_of(Attention)] = MultiHead()
    mlp: Annotated[FeedForward, any_kind_of(FeedForward)] = Mlp()
    norm: Annotated[Norm, any_kind_of(Norm)] = LayerNorm()
    bias: bool = True  # in projections and norms
    tied: bool = True  # the head is the token table
    dropout: BelowOne = 0.0  # on the embeddings and on each branch's output
    init_std: PositiveFloat = 0.02
    kernels: Literal["auto", "reference"] = "auto"

    @property
    def head_size(self) -> int:
        return self.width // self.heads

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
