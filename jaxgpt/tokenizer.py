"""Text to ids and back. No text encodes to end-of-text, or to any other control token."""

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
from jaxgpt.hub import ModelFiles

FILE_NAME = "tokenizer.jaxgpt.json"
NAMES = ("gpt2", "bytes", "chars")
GPT2_REPOSITORY = "openai-community/gpt2"

# tiktoken overflows its stack on far longer runs of white space.
PIECE = 2**16
# Each reaches up to the last place of a kind where tokenizers start a new word, whatever stands around it.
_WHOLE_WORDS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S(?= )", r".*\w(?=\n)", r".*\S\n(?=\w)")]


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """One text, recut into pieces that encode to the ids of the whole. Only a word longer than PIECE is broken."""
    rest = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > PIECE:
            matches = (pattern.match(text, start, start + PIECE) for pattern in _WHOLE_WORDS)
            end = next((match.end() for match in matches if match), start + PIECE)
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


class Tokenizer(abc.ABC):
    name: str
    tokens: list[bytes]  # what each id stands for; nothing, for a control token
    end_of_text: int
    stop_ids: frozenset[int]  # what ends a generation
    prefix: tuple[int, ...] = ()  # what the model expects before a prompt

    @property
    def size(self) -> int:
        return len(self.tokens)

    def encode(self, text: str, *, continues: bool = False) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint32), *self.encode_blocks([text], continues=continues)])

    def encode_blocks(self, blocks: Iterable[str], *, continues: bool = False) -> Iterator[np.ndarray]:
        """The ids of one text, a piece at a time. `continues` says that other text stands before it."""
        for piece in pieces(blocks):
            yield self.encode_piece(checked_text(piece), continues)
            continues = True

    def encode_prompt(self, text: str) -> list[int]:
        """What the model reads for a prompt. An empty one starts a new document."""
        return [*self.prefix, *self.encode(text).tolist()] or [self.end_of_text]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of `ids`, less control tokens. Bytes that make no whole character become U+FFFD."""
        return b"".join(self.tokens[i] for i in ids).decode(errors="replace")

    @abc.abstractmethod
    def encode_piece(self, text: str, continues: bool = False) -> np.ndarray: ...


class OwnTokenizer(Tokenizer):
    """One that jaxgpt makes, and stores with tokens and runs. Its last id is end-of-text."""

    def __init__(self, name: str, tokens: list[bytes], **stored: Any) -> None:
        self.name, self.tokens, self._stored = name, [*tokens, b""], stored
        self.end_of_text = len(tokens)
        self.stop_ids = frozenset([self.end_of_text])

    def to_json(self) -> str:
        return json.dumps({"name": self.name, **self._stored})

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()


class Bytes(OwnTokenizer):
    def __init__(self) -> None:
        super().__init__("bytes", [bytes([byte]) for byte in range(256)], kind="bytes")

    def encode_piece(self, text: str, continues: bool = False) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)


class Chars(OwnTokenizer):
    def __init__(self, alphabet: str) -> None:
        super().__init__("chars", [character.encode() for character in alphabet], kind="chars", alphabet=alphabet)
        self._ids = np.full(0x110000, self.end_of_text, np.uint32)
        self._ids[_code_points(alphabet)] = np.arange(len(alphabet))

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Chars":
        used = np.zeros(0x110000, bool)
        for text in texts:
            used[_code_points(text)] = True
        return cls("".join(map(chr, np.flatnonzero(used))))

    def encode_piece(self, text: str, continues: bool = False) -> np.ndarray:
        ids = self._ids[_code_points(text)]
        if len(unknown := np.flatnonzero(ids == self.end_of_text)):
            raise UserError(f"The chars tokenizer has no {text[unknown[0]]!r}: its training text never used it.")
        return ids


class Tiktoken(OwnTokenizer):
    def __init__(self, name: str, pattern: str, tokens: list[bytes]) -> None:
        stored = [base64.b64encode(token).decode() for token in tokens]
        super().__init__(name, tokens, kind="tiktoken", pattern=pattern, tokens_base64=stored)
        ranks = {token: rank for rank, token in enumerate(tokens)}
        self._encoding = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})

    def encode_piece(self, text: str, continues: bool = False) -> np.ndarray:
        return self._encoding.encode_to_numpy(text, disallowed_special=())


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The text holds {text[error.start]!r}, which is not valid UTF-8.") from None
    return text


def make_tokenizer(name: str, texts: Iterable[str] = ()) -> OwnTokenizer:
    """`texts` is the corpus. Only a tokenizer that is made from it reads it."""
    if name not in NAMES:
        raise UserError(f"There is no tokenizer {name!r}. {suggest(name, NAMES)}")
    return Bytes() if name == "bytes" else Chars.of(texts) if name == "chars" else _gpt2()


def read_tokenizer(folder: Path) -> OwnTokenizer:
    path = folder / FILE_NAME
    try:
        match json.loads(path.read_bytes()):
            case {"kind": "bytes"}:
                return Bytes()
            case {"kind": "chars", "alphabet": alphabet}:
                return Chars(alphabet)
            case {"kind": "tiktoken", "name": name, "pattern": pattern, "tokens_base64": tokens}:
                return Tiktoken(name, pattern, [base64.b64decode(token) for token in tokens])
        raise ValueError("no known kind of tokenizer")
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy the whole folder again.") from None


def _gpt2() -> Tiktoken:
    """From GPT-2's files on the hub. tiktoken's own copies are on a host that many clusters cannot reach."""
    try:
        files = ModelFiles(GPT2_REPOSITORY, prefer_cache=True)
        merges, vocab = (str(files.require(name)) for name in ("merges.txt", "vocab.json"))
    except UserError as error:
        raise UserError(f"{error}\nIt holds GPT-2's vocabulary. The bytes tokenizer needs no download.") from error
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, vocab)
    return Tiktoken("gpt2", r50k_pat_str, sorted(ranks, key=ranks.__getitem__))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
