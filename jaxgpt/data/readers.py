"""Finds the files of a source and reads documents from them: text, JSON Lines and Parquet."""

import contextlib
import functools
import glob
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from jaxgpt.console import log, plural
from jaxgpt.errors import UserError, summary
from jaxgpt.tokenizer import FILE_NAME

Document = Iterable[str]  # its text in blocks, since a file may be larger than memory

CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_RECORDS = (".jsonl", ".ndjson", ".json", ".parquet")
IN_FOLDERS = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".parquet")
# What runs, prepared folders and exports hold, and the files that mark such a folder.
_OUTPUTS = [
    (r"checkpoints|metrics\.jsonl|loss\.png|events\.out\..*|(config|token.*)\.json|(train|val)\.bin", [FILE_NAME]),
    (r"README\.md|.*\.(json|jinja|safetensors)", ["model.safetensors", "model.safetensors.index.json"]),
]


class Record(NamedTuple):
    fields: dict[str, Any]
    where: str  # its file, and its line or row

    def text(self, field: str) -> str:
        """A field that must hold text. Null counts as empty."""
        return self.checked(self.fields[_find_field(field, list(self.fields), self.where)], field)

    def checked(self, text: Any, field: str) -> str:
        if not isinstance(text, str | None):
            raise UserError(f"{self.where}: {field!r} holds {type(text).__name__}, not text.")
        if text and _first_surrogate(text) >= 0:
            raise UserError(f"{self.where}: {field!r} holds half of a \\u escape pair. Mend or remove the record.")
        return text or ""


def find_files(source: str) -> list[Path]:
    """The files of a file name, a folder or a glob, in a fixed order."""
    path = Path(source).expanduser()
    found = [path] if source and path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not source or not found:
        raise UserError(f"Nothing matches {source!r}. Give a file, a folder or a quoted glob.")
    files = [file for match in found for file in (_in_folder(match) if match.is_dir() else [match])]
    files = files if path.is_file() else _without_outputs(files)
    if not files:
        raise UserError(f"{source} holds no {', '.join(IN_FOLDERS)} files. Name others with a glob, as in 'src/*.py'.")
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Save its text to a file first.")
        if _suffix(file) in (".csv", ".tsv"):
            raise UserError(f"{file} is a table of a kind that cannot be read. Save it as JSON Lines or Parquet.")
    return list(dict.fromkeys(files))  # a recursive glob matches a file, and also the folders above it


def read_documents(path: Path, field: str) -> Iterator[Document]:
    """A text file is one document. JSON Lines and Parquet hold one in the `field` of each record."""
    if _suffix(path) in _RECORDS:
        return ([record.text(field)] for record in read_records(path, field))
    return iter([_text(path)])


def read_records(path: Path, only: str | None = None) -> Iterator[Record]:
    """The records of a JSON Lines or Parquet file. With `only`, other fields may be left unread."""
    if _suffix(path) not in _RECORDS:
        raise UserError(f"{path} holds no records. Give JSON Lines (.jsonl) or Parquet.")
    with _reported(path):
        yield from _parquet(path, only) if _suffix(path) == ".parquet" else _json_lines(path)


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def _in_folder(folder: Path) -> list[Path]:
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # which leaves out hidden files
    files = _without_outputs([folder / name for name in names if not (folder / name).is_dir()])
    taken = [file for file in files if _suffix(file) in IN_FOLDERS]
    if taken and (left := sorted(set(files) - set(taken))):
        log(f"Leaving out {plural(len(left), 'file')} of other kinds, such as {left[0]}.")
    return taken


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


@contextlib.contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read: {summary(error)}") from None


def _open(path: Path) -> io.TextIOWrapper:
    """Drops a byte-order mark, reads any line end as a newline, and keeps bad bytes for `_check` to find."""
    codec = CODECS.get(path.suffix.lower())
    return io.TextIOWrapper(pyarrow.input_stream(path, codec, 2**20), "utf-8-sig", "surrogateescape")


def _check(text: str, path: Path, first_line: int) -> None:
    if (at := _first_surrogate(text)) >= 0:
        cause = "this is not UTF-8"
    elif (at := text.find("\0")) >= 0:
        cause = "a NUL byte, as in UTF-16 or binary files, so this is not UTF-8"
    else:
        return
    line = first_line + text.count("\n", 0, at)
    raise UserError(f"{path}, line {line}: {cause} text. Save the file as plain UTF-8.")


def _first_surrogate(text: str) -> int:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1


def _text(path: Path) -> Iterator[str]:
    with _reported(path), _open(path) as file:
        line = 1
        while block := file.read(2**20):
            _check(block, path, line)
            line += block.count("\n")
            yield block


def _json_lines(path: Path) -> Iterator[Record]:
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            _check(line, path, number)
            where = f"{path}, line {number}"
            try:
                record = json.loads(line.removeprefix("\ufeff"))  # files joined by `cat` keep their marks
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise UserError(f"{where}: not JSON ({cause}). Each line must hold one whole object.") from None
            if not isinstance(record, dict):
                raise UserError(f'{where}: each line must hold one object, such as {{"text": "..."}}.')
            yield Record(record, where)


def _parquet(path: Path, only: str | None) -> Iterator[Record]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        columns = [_find_field(only, file.schema_arrow.names, str(path))] if only else None
        rows = (row for batch in file.iter_batches(256, columns=columns) for row in batch.to_pylist())
        yield from (Record(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))


def _find_field(field: str, names: Sequence[str], where: str) -> str:
    matches = [field] if field in names else [name for name in names if name.strip().lower() == field.lower()]
    if len(matches) != 1:
        known = ", ".join(names) or "none"
        raise UserError(f"{where} has no field {field!r}; it has {known}. Name one with --field, or data.field.")
    return matches[0]
