"""The one place that turns a MODEL into a model, a tokenizer and weights."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgpt.config import Mesh
from jaxgpt.errors import UserError, suggest
from jaxgpt.kernels import choose_kernels
from jaxgpt.model import Transformer, declared_weights
from jaxgpt.runs.checkpoints import choose_step, restore
from jaxgpt.runs.folder import read_record
from jaxgpt.sharding import Layout, Tree, make_mesh
from jaxgpt.tokenizer import Tokenizer, read_tokenizer

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16, "bf16": jnp.bfloat16}


class Loaded(NamedTuple):
    model: Transformer
    weights: Tree
    tokenizer: Tokenizer
    step: int


def load_model(folder: Path, checkpoint: str | int, dtype: str | None) -> Loaded:
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"There is no dtype {dtype!r}. {suggest(dtype, DTYPES)}")
    config = read_record(folder).config.model
    step = choose_step(folder, checkpoint)
    tokenizer = read_tokenizer(folder)
    device = jax.local_devices()[0]
    model = Transformer(config, choose_kernels(config, device, DTYPES.get(dtype or "")))
    specs = declared_weights(model)
    layout = Layout(make_mesh(Mesh(), [device]), model.kernels.vocab_multiple)
    weights = restore(folder, step, {"weights": specs}, layout)["weights"]
    # Decoding is bound by reading the matrices, so they are cast once here and not at every token.
    weights = jax.tree.map(
        lambda w, spec: w if spec.role == "vector" else w.astype(model.kernels.dtype), weights, specs
    )
    return Loaded(model, weights, tokenizer, step)
