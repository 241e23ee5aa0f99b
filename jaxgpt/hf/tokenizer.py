"""Any Tokenizer, written as the files that transformers reads."""

import json

import tokenizers

from jaxgpt.tokenizer import Chars, OwnTokenizer, Pretrained, Tiktoken, Tokenizer
from jaxgpt.tokenizer.bpe import PATTERN, word_splitter
from jaxgpt.tokenizer.own import END_OF_TEXT
from jaxgpt.tokenizer.pretrained import GENERATION, SETTINGS, SPELLING, TEMPLATE, TOKENIZER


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
        texts |= {TEMPLATE: tokenizer.chat_template} if tokenizer.chat_template else {}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.end_of_text)
    return {GENERATION: json.dumps(ids, indent=2)} | texts


def _converted(own: OwnTokenizer) -> tokenizers.Tokenizer:
    def spelled(i: int, token: bytes) -> str:
        if not token:  # the library numbers added tokens by the size of the vocabulary, so that may have no gaps
            return END_OF_TEXT if i == own.end_of_text else f"<|unused_{i}|>"
        return token.decode() if isinstance(own, Chars) else token.decode("latin-1").translate(SPELLING)

    ranks = {spelled(i, token): i for i, token in enumerate(own.tokens)}
    if isinstance(own, Chars):
        # With an unknown token that is not in the vocabulary, a new character is an error and is not dropped.
        converted = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, [], unk_token="<unknown>"))
        converted.decoder = tokenizers.decoders.Fuse()
    else:
        merges = [pair for token, i in ranks.items() if len(own.tokens[i]) > 1 for pair in _merges(token, ranks)]
        converted = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, merges, ignore_merges=True))
        converted.pre_tokenizer = word_splitter(own.pattern if isinstance(own, Tiktoken) else PATTERN)
        converted.decoder = tokenizers.decoders.ByteLevel()
    converted.add_special_tokens([END_OF_TEXT])
    return converted


def _merges(token: str, ranks: dict[str, int]) -> list[tuple[str, str]]:
    """The pair that BPE joins to make `token`. tiktoken keeps only ranks, so the merging is played again."""
    if set(token) == {chr(SPELLING[ord(" ")])}:  # p50k's runs of spaces were added by hand, and any two of them join
        return [(token[:n], token[n:]) for n in range(1, len(token)) if token[:n] in ranks and token[n:] in ranks]
    parts = list(token)
    while len(parts) > 2:
        i = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], len(ranks)))
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return [(parts[0], parts[1])]
