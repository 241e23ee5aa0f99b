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
        # tiktoken keeps only ranks, and joins any two neighbours that make a token.
        halves = ((token[:n], token[n:]) for token in ranks for n in range(1, len(token)))
        merges = [(left, right) for left, right in halves if left in ranks and right in ranks]
        converted = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, merges, ignore_merges=True))
        converted.pre_tokenizer = word_splitter(own.pattern if isinstance(own, Tiktoken) else PATTERN)
        converted.decoder = tokenizers.decoders.ByteLevel()
    converted.add_special_tokens([END_OF_TEXT])
    return converted
