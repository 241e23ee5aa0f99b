"""A model's `tokenizer.json`, read as a Tokenizer."""

import functools
import itertools
import json
import re
from typing import Any

import numpy as np
import tokenizers

from jaxgpt.errors import UserError, summary
from jaxgpt.hub import ModelFiles
from jaxgpt.tokenizer.base import Tokenizer

TOKENIZER, SETTINGS, GENERATION, TEMPLATE = (
    "tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja",
)  # fmt: skip

# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
SPELLING = {byte: byte for byte in _VISIBLE} | {byte: 256 + n for n, byte in enumerate(_HIDDEN)}
BYTE_OF = {letter: byte for byte, letter in SPELLING.items()}


class Pretrained(Tokenizer):
    """`tokenizer.json` is followed as it stands, since that is what the model was trained with."""

    def __init__(self, name: str, texts: dict[str, str], config: dict[str, Any]) -> None:
        """`texts` are the model's tokenizer files by name."""
        self.name, self.texts, self._stored = name, texts, {"kind": "pretrained", "texts": texts}
        self.settings = json.loads(texts.get(SETTINGS, "{}"))
        self.named_tokens, self.chat_template = _named_tokens(self.settings), _template(texts, self.settings)
        self._text = self._parsed()
        self._text.encode_special_tokens = True  # so that a control token's name in a text stays text
        added = self._text.get_added_tokens_decoder()
        self.control_names = [token.content for token in added.values() if token.special]

        decoder = json.loads(self._text.decoder.__getstate__()) if self._text.decoder else {}
        read, self.ends_words = _token_reader(decoder, name), "suffix" in decoder
        vocabulary = self._text.get_vocab()
        self.tokens = [b""] * (max(vocabulary.values()) + 1)
        for token, i in vocabulary.items():
            self.tokens[i] = read(token) if i not in added else b"" if added[i].special else token.encode()

        generation = json.loads(texts.get(GENERATION, "{}"))
        ends = [
            vocabulary.get(self.named_tokens.get("eos_token", "")),
            generation.get("eos_token_id", config.get("eos_token_id")),
        ]
        ids = [i for end in ends for i in (end if isinstance(end, list) else [end]) if i is not None and i < self.size]
        self.stop_ids, self.end_of_text = frozenset(ids), ids[0] if ids else self.size - 1

        framed = self._text.post_process(
            self._text.encode(self.decode(range(self.size)[:300]), add_special_tokens=False)
        )
        count = len(list(itertools.takewhile(bool, framed.special_tokens_mask)))
        self.prefix = tuple(framed.ids[:count])

    def standing_alone(self, name: str) -> "Pretrained":
        """For a new model, whose config cannot say which class of tokenizer it has, or which id ends a text."""
        end = self._text.id_to_token(self.end_of_text)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end} | self.settings
        ends = {"eos_token_id": [self.end_of_text, *sorted(self.stop_ids - {self.end_of_text})]}
        return Pretrained(name, self.texts | {SETTINGS: json.dumps(settings), GENERATION: json.dumps(ends)}, {})

    def with_template(self, template: str) -> "Pretrained":
        return Pretrained(self.name, self.texts | {TEMPLATE: template}, {})

    def encode_piece(self, text: str, continues: bool = False) -> np.ndarray:
        return self._encode(self._text, text, continues)

    def encode_with_controls(self, text: str, continues: bool) -> np.ndarray:
        return self._encode(self._controls, text, continues)

    def _encode(self, tokenizer: tokenizers.Tokenizer, text: str, continues: bool) -> np.ndarray:
        # Some tokenizers put a space before a text. Something in front that merges with nothing takes it instead.
        front = ("a" if text[:1].isspace() else "\n") if continues and self._adds_a_space else ""
        return np.array(self._ids(tokenizer, front + text)[len(front and self._ids(tokenizer, front)) :], np.uint32)

    @functools.cached_property
    def _controls(self) -> tokenizers.Tokenizer:
        return self._parsed()

    @functools.cached_property
    def _adds_a_space(self) -> bool:
        return b"a" in self.tokens and self.decode(self._ids(self._text, "a")) == " a"

    def _parsed(self) -> tokenizers.Tokenizer:
        parsed = tokenizers.Tokenizer.from_str(self.texts[TOKENIZER])
        parsed.no_truncation()
        parsed.no_padding()
        return parsed

    def _ids(self, tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
        try:
            return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        except Exception as error:  # the library raises no narrower kind
            lacking = next((repr(c) for c in text if c.encode() not in self.tokens), summary(error))
            raise UserError(f"The tokenizer of {self.name} cannot encode this text: it has no {lacking}.") from None


def read_pretrained(files: ModelFiles, config: dict[str, Any]) -> Pretrained | None:
    if not files.find(TOKENIZER):
        return None
    paths = {name: files.find(name) for name in (TOKENIZER, SETTINGS, GENERATION, TEMPLATE)}
    try:
        return Pretrained(files.name, {name: p.read_text("utf-8-sig") for name, p in paths.items() if p}, config)
    except UserError:
        raise
    except Exception as error:  # the library raises no narrower kind
        raise UserError(f"The tokenizer files of {files.name} cannot be read: {summary(error)}") from error


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: value for key, value in named.items() if isinstance(value, str)}


def _template(texts: dict[str, str], settings: dict[str, Any]) -> str | None:
    template = texts.get(TEMPLATE) or settings.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _token_reader(decoder: dict[str, Any], name: str) -> Any:
    """From a token's spelling in the vocabulary to its bytes."""
    kinds = {step.get("type") for step in decoder.get("decoders", [decoder])} - {None}
    if decoder.get("type") == "BPEDecoder":
        return lambda token: token.replace(decoder["suffix"], " ").encode()
    if unknown := kinds - {"ByteLevel", "ByteFallback", "Metaspace", "Replace", "Fuse", "Strip"}:
        raise UserError(f"The tokenizer of {name} has a {min(unknown)} decoder, which jaxgpt does not implement.")

    def read(token: str) -> bytes:
        if "ByteLevel" in kinds:
            return token.translate(BYTE_OF).encode("latin-1", "replace")
        if "ByteFallback" in kinds and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return (token.replace("▁", " ") if kinds & {"Metaspace", "Replace"} else token).encode()

    return read
