"""Learns a byte-level BPE vocabulary with `tokenizers`. tiktoken then encodes with it, which is faster."""

import re
from collections.abc import Iterable

import tokenizers
from tokenizers import pre_tokenizers

from jaxgpt.console import log
from jaxgpt.errors import UserError
from jaxgpt.tokenizer.base import pieces
from jaxgpt.tokenizer.own import Tiktoken
from jaxgpt.tokenizer.pretrained import BYTE_OF

# Unlike GPT-2's, it keeps a letter's marks with it, which many scripts need, and knows no English endings.
PATTERN = r" ?[\p{L}\p{M}]+| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
FEWEST, MOST = 257, 2**20
LONGEST = 64  # bytes in a token


def bpe_size(name: str) -> int | None:
    """The N of `bpe:N`, which counts end-of-text."""
    if not re.match("bpe(:|$)", name):
        return None
    if not (name[4:].isdecimal() and FEWEST <= int(name[4:]) <= MOST):
        raise UserError(f"The tokenizer cannot be {name}. Give a size from {FEWEST} to {MOST:,}, as in bpe:8192.")
    return int(name[4:])


def word_splitter(pattern: str) -> pre_tokenizers.PreTokenizer:
    """A pattern of tiktoken's in `tokenizers`, where `{1,3}+` would repeat and `$` would be any line's end."""
    words = tokenizers.Regex(pattern.replace("{1,3}+", "{1,3}").replace("++$", r"++\z"))
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), spelling])


def learn_bpe(size: int, texts: Iterable[str]) -> Tiktoken:
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = word_splitter(PATTERN)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - 1, initial_alphabet=alphabet, max_token_length=LONGEST, min_frequency=2, show_progress=False
    )
    # Read first: the library would call the iterator from its own threads, and wrap its errors.
    learner.train_from_iterator([piece for text in texts for piece in pieces([text])], trainer)
    ranks = learner.get_vocab()
    if len(ranks) < size - 1:
        log(f"The text repeats too little for {size:,} ids, so the tokenizer has {len(ranks) + 1:,}.", "yellow")
    tokens = [token.translate(BYTE_OF).encode("latin-1") for token in sorted(ranks, key=ranks.__getitem__)]
    return Tiktoken(f"bpe:{size}", PATTERN, tokens)
