"""Text to ids and back. Every tokenizer's last id is end-of-text, and no text encodes to it."""

import abc
import base64
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import tiktoken.load
from tiktoken_ext.openai_public import r50k_pat_str

from jaxgpt.errors import UserError, suggest

FILE_NAME = "tokenizer.jaxgpt.json"
NAMES = ("gpt2", "bytes", "chars")
GPT2_REPOSITORY = "openai-community/gpt2"

# tiktoken overflows its stack on far longer runs of white space.
PIECE = 2**16
# Up to the last place where GPT-2's pattern starts a new word, whatever stands on either side.
_WHOLE_WORDS = re.compile(r".*\S(?=[ \n])", re.DOTALL)


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """One text, recut into pieces that encode to the ids of the whole. Only a word longer than PIECE is broken."""
    rest = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > PIECE:
            words = _WHOLE_WORDS.match(text, start, start + PIECE)
            end = words.end() if words else start + PIECE
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


class Tokenizer(abc.ABC):
    name: str
    size: int

    @property
    def end_of_text(self) -> int:
        return self.size - 1

    def encode(self, text: str) -> np.ndarray:
        try:
            return np.concatenate([np.zeros(0, np.uint32), *map(self.encode_piece, pieces([text]))])
        except UnicodeEncodeError as error:
            raise UserError(f"The text holds {error.object[error.start]!r}, which is not valid UTF-8.") from None

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of `ids`, less end-of-text marks. Bytes that make no whole character become U+FFFD."""
        return self._bytes([int(i) for i in ids if i != self.end_of_text]).decode(errors="replace")

    def to_json(self) -> str:
        return json.dumps({"name": self.name, **self._fields()})

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    @abc.abstractmethod
    def encode_piece(self, text: str) -> np.ndarray: ...

    @abc.abstractmethod
    def _bytes(self, ids: list[int]) -> bytes: ...

    @abc.abstractmethod
    def _fields(self) -> dict[str, Any]: ...


class Bytes(Tokenizer):
    name = "bytes"
    size = 257

    def encode_piece(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def _bytes(self, ids: list[int]) -> bytes:
        return bytes(ids)

    def _fields(self) -> dict[str, Any]:
        return {"kind": "bytes"}


class Chars(Tokenizer):
    name = "chars"

    def __init__(self, alphabet: str) -> None:
        self.alphabet, self.size = alphabet, len(alphabet) + 1
        self._ids = np.full(0x110000, self.end_of_text, np.uint32)
        self._ids[_code_points(alphabet)] = np.arange(len(alphabet))

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Chars":
        used = np.zeros(0x110000, bool)
        for text in texts:
            used[_code_points(text)] = True
        return cls("".join(map(chr, np.flatnonzero(used))))

    def encode_piece(self, text: str) -> np.ndarray:
        ids = self._ids[_code_points(text)]
        if len(unknown := np.flatnonzero(ids == self.end_of_text)):
            raise UserError(f"The chars tokenizer has no {text[unknown[0]]!r}: its training text never used it.")
        return ids

    def _bytes(self, ids: list[int]) -> bytes:
        return "".join(self.alphabet[i] for i in ids).encode()

    def _fields(self) -> dict[str, Any]:
        return {"kind": "chars", "alphabet": self.alphabet}


class Tiktoken(Tokenizer):
    def __init__(self, name: str, pattern: str, tokens: list[bytes]) -> None:
        self.name, self.pattern, self.tokens, self.size = name, pattern, tokens, len(tokens) + 1
        ranks = {token: rank for rank, token in enumerate(tokens)}
        self._encoding = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})

    def encode_piece(self, text: str) -> np.ndarray:
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def _bytes(self, ids: list[int]) -> bytes:
        return self._encoding.decode_bytes(ids)

    def _fields(self) -> dict[str, Any]:
        tokens = [base64.b64encode(token).decode() for token in self.tokens]
        return {"kind": "tiktoken", "pattern": self.pattern, "tokens": tokens}


def make_tokenizer(name: str, texts: Iterable[str] = ()) -> Tokenizer:
    """`texts` is the corpus. Only a tokenizer that is made from it reads it."""
    if name not in NAMES:
        raise UserError(f"There is no tokenizer {name!r}. {suggest(name, NAMES)}")
    return Bytes() if name == "bytes" else Chars.of(texts) if name == "chars" else _gpt2()


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / FILE_NAME
    try:
        match json.loads(path.read_bytes()):
            case {"kind": "bytes"}:
                return Bytes()
            case {"kind": "chars", "alphabet": alphabet}:
                return Chars(alphabet)
            case {"kind": "tiktoken", "name": name, "pattern": pattern, "tokens": tokens}:
                return Tiktoken(name, pattern, [base64.b64decode(token) for token in tokens])
        raise ValueError("no known kind of tokenizer")
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy the whole folder again.") from None


def _gpt2() -> Tiktoken:
    """From GPT-2's files on the hub. tiktoken's own copies are on a host that many clusters cannot reach."""
    import huggingface_hub.utils

    def fetch(name: str) -> str:
        cached = huggingface_hub.try_to_load_from_cache(GPT2_REPOSITORY, name)
        return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(GPT2_REPOSITORY, name)

    try:
        with huggingface_hub.utils.disable_progress_bars():
            merges, vocab = fetch("merges.txt"), fetch("vocab.json")
    except Exception as error:  # the hub client raises errors of several unrelated libraries
        raise UserError(
            f"GPT-2's vocabulary could not be downloaded from {GPT2_REPOSITORY} on huggingface.co "
            f"({type(error).__name__}).\nGo online once, or use the bytes tokenizer, which needs no download."
        ) from error
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, vocab)
    return Tiktoken("gpt2", r50k_pat_str, sorted(ranks, key=ranks.__getitem__))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
