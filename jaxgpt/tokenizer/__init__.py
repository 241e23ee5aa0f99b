"""Text to ids and back: tokenizers by name, and as they are stored with tokens and runs."""

import base64
import json
from collections.abc import Iterable
from pathlib import Path

from jaxgpt.errors import UserError, suggest
from jaxgpt.hub import CONFIG, ModelFiles
from jaxgpt.tokenizer.base import Tokenizer, checked_text, pieces
from jaxgpt.tokenizer.own import Bytes, Chars, OwnTokenizer, Tiktoken, gpt2
from jaxgpt.tokenizer.pretrained import Pretrained, read_pretrained

__all__ = ["Bytes", "Chars", "OwnTokenizer", "Pretrained", "Tiktoken", "Tokenizer", "checked_text", "pieces"]

FILE_NAME = "tokenizer.jaxgpt.json"
GPT1_REPOSITORY = "openai-community/openai-gpt"
KNOWN_SIZES = {"gpt2": 50_257, "gpt1": 40_478, "bytes": 257}  # so that a plan needs no download


def make_tokenizer(name: str, texts: Iterable[str] = ()) -> Tokenizer:
    """`name` may be any MODEL. `texts` is the corpus; only a tokenizer that is made from it reads it."""
    if name in ("bytes", "chars", "gpt2"):
        return Bytes() if name == "bytes" else Chars.of(texts) if name == "chars" else gpt2()
    if name != "gpt1" and "/" not in name and not Path(name).is_dir():
        raise UserError(f"There is no tokenizer or folder {name!r}. {suggest(name, [*KNOWN_SIZES, 'chars'])}")
    if (Path(name).expanduser() / FILE_NAME).is_file():
        return read_tokenizer(Path(name).expanduser())
    files = ModelFiles(GPT1_REPOSITORY if name == "gpt1" else name, prefer_cache=True)
    if (pretrained := read_pretrained(files, files.read_json(CONFIG))) is None:
        raise UserError(f"{name} has no tokenizer.json. Name another tokenizer.")
    return pretrained.standing_alone(name)


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / FILE_NAME
    try:
        match json.loads(path.read_bytes()):
            case {"kind": "bytes"}:
                return Bytes()
            case {"kind": "chars", "alphabet": alphabet}:
                return Chars(alphabet)
            case {"kind": "tiktoken", "name": name, "pattern": pattern, "tokens_base64": tokens}:
                return Tiktoken(name, pattern, [base64.b64decode(token) for token in tokens])
            case {"kind": "pretrained", "name": name, "texts": texts}:
                return Pretrained(name, texts, {})
        raise ValueError("no known kind of tokenizer")
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy the whole folder again.") from None
