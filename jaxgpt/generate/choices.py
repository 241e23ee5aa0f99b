"""What is chosen before writing starts: the draft, the cache, the chunk, and batches that fit the memory."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax

from jaxgpt import hosts
from jaxgpt.config.codec import has_own_parts
from jaxgpt.console import log
from jaxgpt.errors import UserError
from jaxgpt.generate.decoding import CHUNK
from jaxgpt.generate.loop import Text, Writer
from jaxgpt.hardware import memory_bytes
from jaxgpt.kernels import Kernels
from jaxgpt.loading import Source, open_model
from jaxgpt.model import Network
from jaxgpt.model.costs import Outline
from jaxgpt.sharding import Tree, bucket

MOST_ROWS = {"cpu": 32}  # in a batch; an accelerator takes more
CPU_CHUNK_BYTES = 2**32  # of weights, which a CPU reads in about a fifth of a second


def open_draft(source: Source, draft: Any) -> str | Source | None:
    """None, "lookup" and "mtp" as they are, and for any other name its model. Refuses what cannot serve `source`."""
    if draft == "mtp" and not getattr(source.config, "mtp_heads", 0):
        raise UserError(f"{source.name} has no head for multi-token prediction. Draft with lookup or a smaller model.")
    if draft in (None, "lookup", "mtp"):
        return draft
    if not isinstance(draft, str | os.PathLike | Source):
        raise UserError(f"draft cannot be {draft!r}. Give lookup, mtp, a model's name or a loaded model.")
    draft = open_model(draft)
    if draft.text_tokenizer().tokens != source.text_tokenizer().tokens:
        raise UserError(
            f"The draft {draft.name} has another vocabulary than {source.name}. Choose one with the same tokenizer."
        )
    return draft


@functools.cache
def can_cache(model: Network) -> bool:
    if has_own_parts(model.config) and not _outline(model).keeps_slots():
        log("A layer of this model keeps no slot for each token, so the whole text is read again for each.", "dim")
        return False
    return True


def chunk_for(weights: Tree, platform: str) -> int:
    """A large model's text would otherwise come in bursts, and run on for seconds past its end."""
    return max(1, min(CHUNK, CPU_CHUNK_BYTES // max(1, _bytes_a_device(weights)))) if platform == "cpu" else CHUNK


def _bytes_a_device(weights: Tree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(weights))


def batches(texts: Sequence[Text], writer: Writer) -> list[list[Text]]:
    """Prompts of like length go together, the longest first, in batches of one size but for the last."""
    if len(texts) < 2:
        return [list(texts)] * len(texts)
    model, new = writer.decoder.model, int(writer.options.max_new_tokens)
    room = (min(hosts.gather(memory_bytes(writer.mesh))) - _bytes_a_device(writer.weights)) / 2
    platform = writer.mesh.devices.flat[0].platform
    order, config = sorted(texts, key=lambda text: -len(text.ids)), model.config
    prompt, slots = (bucket(len(order[0].ids) + more, config.context) for more in (0, new))
    # A cache exists twice while it grows. Then come the work of the prefill, and a few copies of the logits.
    work = prompt * (16 * getattr(config, "width", 0) + getattr(config, "heads", 0) * prompt)
    each = 2 * slots * _cache_bytes(model) + 4 * work + 64 * config.vocab_size
    most = max(1, min(MOST_ROWS.get(platform, 512), int(room // each)))
    size = math.ceil(len(texts) / math.ceil(len(texts) / most))
    return [order[first : first + size] for first in range(0, len(order), size)]


@functools.cache
def _cache_bytes(model: Network) -> int:
    return _outline(model).cache_bytes_per_token()


def _outline(model: Network) -> Outline:
    return Outline(model.clone(kernels=Kernels(model.kernels.dtype)))
