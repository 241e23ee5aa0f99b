"""The config of a run. A field left at None is worked out after the overrides, when the run starts."""

from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from jaxgpt.config.models import Model, Transformer
from jaxgpt.config.sections import BelowOne, Section, Variant, any_kind_of

Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Steps = Annotated[int, Field(gt=0, lt=2**31)]


class Data(Section):
    source: str | None = None  # the built-in corpus
    val_source: str | None = None  # a split of the source
    field: str = "text"
    val_fraction: BelowOne | None = None  # a tenth, up to 10M tokens
    tokenizer: str = "gpt2"


class Train(Section):
    steps: Steps | None = None  # from the epochs
    epochs: PositiveFloat = 1.0
    batch: PositiveInt | None = None  # suits the size of the data, up to batch_tokens
    batch_tokens: PositiveInt = 524_288
    length: PositiveInt | None = None  # the model's context
    micro_batch: PositiveInt | None = None  # the largest that fits
    eval_tokens: PositiveInt | None = None  # twenty batches
    seed: Seed = 0
    log_every: PositiveInt = 10
    eval_every: PositiveInt = 250
    save_every: PositiveInt = 1000
    save_minutes: PositiveFloat = 30.0  # the longest time between saves
    keep: PositiveInt = 3  # the latest checkpoints, besides the best


class Optimizer(Variant):
    """A rule for updates. All share clipping and the schedule: a linear warm-up, then a cosine."""

    # If so, a deep model's blocks are updated as one stack, which compiles far faster.
    treats_each_value_alone: ClassVar[bool] = False

    lr: NonNegativeFloat = 6e-4
    warmup: Fraction = 0.05  # of the steps
    floor: Fraction = 0.1  # the last rate, as a fraction of the peak
    clip: PositiveFloat | None = 1.0  # the largest gradient norm; None for no clipping


class AdamW(Optimizer, kind="adamw"):
    treats_each_value_alone: ClassVar[bool] = True

    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1  # on matrices and tables; never on norms or biases


class Mesh(Section):
    data: PositiveInt | None = None  # every device that the other axes leave
    fsdp: PositiveInt = 1
    expert: PositiveInt = 1
    tensor: PositiveInt = 1


class Config(Section):
    model: Annotated[Model, any_kind_of(Model)] = Transformer()
    data: Data = Data()
    train: Train = Train()
    optimizer: Annotated[Optimizer, any_kind_of(Optimizer)] = AdamW()
    mesh: Mesh = Mesh()
