"""Any Tokenizer, written as the files that transformers reads."""

import json

import tokenizers

from jaxgpt.tokenizer import Chars, OwnTokenizer, Pretrained, Tokenizer
from jaxgpt.tokenizer.pretrained import GENERATION, SETTINGS, SPELLING, TOKENIZER

END_OF_TEXT = "<|endoftext|>"


def tokenizer_files(tokenizer: Tokenizer, context: int) -> dict[str, str]:
    """The files with which transformers gives the same ids, by name."""
    if isinstance(tokenizer, Pretrained):
        texts = tokenizer.texts
    else:
        assert isinstance(tokenizer, OwnTokenizer)
        # Only under this class does transformers keep a tokenizer.json as it is.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": context}
        settings |= {"eos_token": END_OF_TEXT, "bos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
        settings |= {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
        texts = {TOKENIZER: _converted(tokenizer).to_str(), SETTINGS: json.dumps(settings, indent=2)}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.end_of_text)
    return {GENERATION: json.dumps(ids, indent=2)} | texts


def _converted(own: OwnTokenizer) -> tokenizers.Tokenizer:
    tokens = own.tokens[: own.end_of_text]
    if isinstance(own, Chars):
        # With an unknown token that is not in the vocabulary, a new character is an error and is not dropped.
        vocabulary = {token.decode(): i for i, token in enumerate(tokens)}
        converted = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unknown>"))
        converted.decoder = tokenizers.decoders.Fuse()
    else:
        ranks = {token.decode("latin-1").translate(SPELLING): i for i, token in enumerate(tokens)}
        merges = [_last_merge(token, ranks) for token in ranks if len(token) > 1]
        converted = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, merges))
        converted.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)  # GPT-2's pattern
        converted.decoder = tokenizers.decoders.ByteLevel()
    converted.add_special_tokens([END_OF_TEXT])
    return converted


def _last_merge(token: str, ranks: dict[str, int]) -> tuple[str, str]:
    """The pair that BPE joins to make `token`. tiktoken keeps only ranks, so the merging is played again."""
    parts = list(token)
    while len(parts) > 2:
        i = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], len(ranks)))
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts[0], parts[1]
