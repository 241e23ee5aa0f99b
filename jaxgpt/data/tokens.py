"""A prepared folder: `train.bin` and `val.bin` of little-endian ids, the tokenizer, and `tokens.json`."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxgpt.errors import UserError
from jaxgpt.tokenizer import FILE_NAME, Tokenizer

FORMAT_VERSION = 1
MANIFEST = "tokens.json"
SIDES = ("train", "val")


def id_type(vocab: int) -> np.dtype:
    return np.dtype("<u2" if vocab <= 2**16 else "<u4")


@dataclasses.dataclass(frozen=True)
class TokenStream:
    """Arrays of ids, read as if they were joined."""

    parts: Sequence[np.ndarray]
    vocab: int
    digest: str  # stands for the content

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` ids from `start` on, or fewer at the end."""
        found = []
        for part in self.parts:
            found.append(part[max(start, 0) : max(start + count, 0)])
            start -= len(part)
        ids = np.concatenate(found)
        if len(ids) and ids.max() >= self.vocab:  # a compiled lookup would clamp it and say nothing
            raise UserError(f"A token file holds id {ids.max()}, past its {self.vocab} tokens. Prepare it again.")
        return ids


@dataclasses.dataclass(frozen=True)
class Prepared:
    folder: Path
    documents: int
    val_fraction: float | None
    train: TokenStream
    val: TokenStream

    @property
    def whole(self) -> TokenStream:
        train, val = self.train, self.val
        return (
            TokenStream([*train.parts, *val.parts], train.vocab, f"{train.digest}+{val.digest}") if len(val) else train
        )


def is_prepared(path: Path) -> bool:
    return any(all((path / name).is_file() for name in (mark, FILE_NAME)) for mark in (MANIFEST, "train.bin"))


def write_manifest(folder: Path, tokenizer: Tokenizer, documents: int, val_fraction: float | None) -> None:
    """The last step of preparing: a folder with no manifest is never used."""
    (folder / FILE_NAME).write_text(tokenizer.to_json())
    manifest: dict[str, object] = {"format_version": FORMAT_VERSION, "vocab": tokenizer.size, "documents": documents}
    manifest["val_fraction"] = val_fraction
    for side in SIDES:
        with open(folder / f"{side}.bin", "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            count = file.tell() // id_type(tokenizer.size).itemsize
        manifest[side] = {"tokens": count, "sha256": digest}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def open_prepared(folder: Path) -> Prepared:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was prepared by a newer jaxgpt. Upgrade to read it.")
        dtype = id_type(manifest["vocab"])

        def stream(side: str) -> TokenStream:
            path, count = folder / f"{side}.bin", manifest[side]["tokens"]
            if path.stat().st_size != count * dtype.itemsize:
                raise ValueError(f"{path.name} should hold {count:,} tokens")
            ids = np.asarray(np.memmap(path, dtype, "r")) if count else np.zeros(0, dtype)
            return TokenStream([ids], manifest["vocab"], manifest[side]["sha256"])

        return Prepared(folder, manifest["documents"], manifest["val_fraction"], stream("train"), stream("val"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is not a whole prepared folder ({error}). Prepare its text again.") from None
