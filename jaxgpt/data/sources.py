"""From a SOURCE to its files on this machine."""

import functools
import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxgpt.console import log, plural
from jaxgpt.data.hub import dataset_files
from jaxgpt.data.readers import RECORDS, suffix
from jaxgpt.data.tokens import DRAFT, is_prepared
from jaxgpt.errors import UserError
from jaxgpt.remote import any_path, local_source
from jaxgpt.tokenizer import FILE_NAME

TEXTS = (".txt", ".text", ".md", ".markdown", ".rst", *RECORDS)
TOKEN_FILES = (".bin", ".npy")
# What runs, prepared folders and exports hold, and the files that mark such a folder.
_OUTPUTS = [
    (r"checkpoints|profile|metrics\.jsonl|loss\.png|events\.out\..*", [FILE_NAME]),
    (r"(config|token.*)\.json|(train|val)\.bin", [FILE_NAME]),
    (r"README\.md|.*\.(json|jinja|safetensors)", ["model.safetensors", "model.safetensors.index.json"]),
]


class Found(NamedTuple):
    files: list[Path]  # in a fixed order; none for a prepared folder
    prepared: Path | None = None
    left_out: int = 0  # files of other kinds

    @property
    def holds_tokens(self) -> bool:
        """Whether these are another trainer's token files."""
        return any(file.suffix.lower() in TOKEN_FILES for file in self.files)


def locate(source: str) -> Found:
    """`source` is a file, a folder, a glob or a prepared folder: here, in `gs://` or in `hf://datasets/`."""
    if source.startswith("hf://"):
        files = dataset_files(source, _wanted)
        return Found([], files[0].parent) if is_prepared(files[0].parent) else Found(files)
    path = any_path(local_source(source))
    if is_prepared(path):
        return Found([], path)
    if (path / DRAFT).is_dir():
        raise UserError(f"{source} is only partly prepared. Run its `jaxgpt prepare` again, which carries on.")
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not source or not matches:
        several = """ In a config, write several as '["a.txt", "b.txt"]'.""" * ("," in source)
        raise UserError(f"Nothing matches {source!r}. Give a file, a folder or a quoted glob.{several}")
    within = {match: _in_folder(match) for match in matches if match.is_dir()}
    # A recursive glob matches a file, and also the folders above it.
    files = list(
        dict.fromkeys(f for match in matches for f in (_wanted(within[match]) if match in within else [match]))
    )
    files = files if path.is_file() else _without_outputs(files)
    if not files and (path / "config.json").is_file():
        raise UserError(f"{source} is a model, and this needs text. To train on from it, use --config.init_from.")
    if not files:
        raise UserError(f"{source} holds no {', '.join(TEXTS)} files. Name others with a glob, as in 'src/*.py'.")
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Save its text to a file first.")
    if left := sorted({file for inside in within.values() for file in inside} - set(files)):
        log(f"Leaving out {plural(len(left), 'file')} of other kinds, such as {left[0]}.")
    return Found(files, None, len(left))


def text_files(found: Found, source: str) -> list[Path]:
    if found.prepared or found.holds_tokens:
        raise UserError(f"{source} holds tokens, and this needs text. Training reads tokens as they are.")
    return found.files


def stamps(files: Sequence[Path]) -> list[tuple]:
    """What changes when a file does. A copy can keep its size and modification time, but not its change time."""
    return [(str(file.resolve()), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]


def _in_folder(folder: Path) -> list[Path]:
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # which leaves out hidden files
    return _without_outputs([folder / name for name in names if not (folder / name).is_dir()])


def _wanted(files: list[Path]) -> list[Path]:
    """Of a folder's files: another trainer's tokens, which often lie beside their text, or else the text."""
    tokens = [file for file in files if re.fullmatch(r"(.*_)?(train|val)(_\d+)?\.(bin|npy)", file.name)]
    return tokens or [file for file in files if suffix(file) in TEXTS]


def _without_outputs(files: list[Path]) -> list[Path]:
    """Otherwise a run or an export inside the source would change the data that the next start finds."""

    @functools.cache
    def is_output(path: Path) -> bool:
        if path.parent == path:
            return False
        for names, marks in _OUTPUTS:
            if re.fullmatch(names, path.name) and any((path.parent / mark).exists() for mark in marks):
                return True
        return is_output(path.parent)

    return [file for file in files if not is_output(file)]
