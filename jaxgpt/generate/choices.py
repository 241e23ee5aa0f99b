"""What is chosen before writing starts: the draft, and batches that fit the memory."""

import functools
import math
from collections.abc import Sequence

from jaxgpt.config import Transformer
from jaxgpt.errors import UserError
from jaxgpt.generate.drafts import Draft, Lookup, OwnHeads, SmallerModel
from jaxgpt.generate.loop import Text
from jaxgpt.kernels import Kernels
from jaxgpt.loading import Source
from jaxgpt.model import Network
from jaxgpt.model.costs import Outline
from jaxgpt.sharding import bucket

MOST_ROWS = {"cpu": 32}  # in a batch; an accelerator takes more


def check_draft(source: Source, draft: str | Source | None) -> None:
    if draft == "mtp" and not (isinstance(source.config, Transformer) and source.config.mtp_heads):
        raise UserError(f"{source.name} has no head for multi-token prediction. Draft with lookup or a smaller model.")
    if isinstance(draft, Source) and draft.text_tokenizer().tokens != source.text_tokenizer().tokens:
        raise UserError(
            f"The draft {draft.name} has another vocabulary than {source.name}. Choose one with the same tokenizer."
        )


def make_draft(kind: str, model: Network, count: int | None) -> Draft:
    """`model` is the one that drafts."""
    if kind == "lookup":
        return Lookup(count or 4)
    return OwnHeads(count or 2, model) if kind == "mtp" else SmallerModel(count or 4, model)


def batches(texts: Sequence[Text], new: int, model: Network, room: float, platform: str) -> list[list[Text]]:
    """Prompts of like length go together, the longest first, in batches of one size but for the last."""
    if len(texts) < 2:
        return [list(texts)] * len(texts)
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
    return Outline(model.clone(kernels=Kernels(model.kernels.dtype))).cache_bytes_per_token()
