"""Tokenises files into a prepared folder, on all cores and in bounded memory."""

import array
import collections
import concurrent.futures
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxgpt.console import console
from jaxgpt.data.readers import find_files, read_documents
from jaxgpt.data.split import held_out
from jaxgpt.data.tokens import Prepared, id_type, open_prepared, write_manifest
from jaxgpt.errors import UserError
from jaxgpt.files import appearing_whole, check_unused
from jaxgpt.hardware import cores
from jaxgpt.remote import local_source
from jaxgpt.tokenizer import Tokenizer, make_tokenizer, pieces

TASK = 2**18  # characters that a thread takes at once
COPY = 2**24  # bytes moved at once

Part = tuple[str, bool]  # a piece of a document, and whether another came before it
END: Part = ("", True)  # of a document


def texts(files: Sequence[Path], field: str) -> Iterator[str]:
    return (block for file in files for document in read_documents(file, field) for block in document)


def prepare_sources(
    sources: Sequence[str], out: Path, tokenizer: str, field: str, val_fraction: float | None
) -> Prepared:
    check_unused(out)
    if not 0 <= (val_fraction or 0) < 1:
        raise UserError(f"val_fraction cannot be {val_fraction}. Give at least 0 and less than 1.")
    files = list(dict.fromkeys(file for source in sources for file in find_files(local_source(source))))
    with appearing_whole(out) as draft:
        prepare(files, draft, make_tokenizer(tokenizer, texts(files, field)), field, val_fraction)
    return open_prepared(out)


def prepare(files: Sequence[Path], folder: Path, tokenizer: Tokenizer, field: str, val_fraction: float | None) -> None:
    """Fills an empty `folder`. Every document that is not empty is followed by one end-of-text."""
    dtype = id_type(tokenizer.size)
    characters, ranks, ends = array.array("q"), array.array("d"), array.array("q")

    def parts() -> Iterator[Part]:
        for file in files:
            for document in read_documents(file, field):
                digest, count = hashlib.sha1(usedforsecurity=False), 0
                for piece in pieces(document):
                    digest.update(piece.encode())
                    yield piece, count > 0
                    count += len(piece)
                if count:
                    characters.append(count)
                    ranks.append(int.from_bytes(digest.digest()[:6]) / 2**48)
                    yield END

    written = 0
    with open(folder / "train.bin", "wb") as out, console.status("Tokenising") as status:
        for ids, ends_within in _encoded(_tasks(parts()), tokenizer):
            ends.extend(written + ends_within)
            out.write(ids.astype(dtype).data)
            written += len(ids)
            status.update(f"Tokenising: {written:,} tokens in {len(ends):,} documents")
    if not written:
        name = files[0] if len(files) == 1 else f"{files[0]}, like the other {len(files) - 1:,} files,"
        raise UserError(f"{name} is empty: it holds no text. Give a file with text in it.")
    held = held_out(np.diff(ends, prepend=0), np.array(characters), np.array(ranks), val_fraction)
    stops = np.array(ends)[held > 0]
    _move_out(folder, (stops - held[held > 0]) * dtype.itemsize, stops * dtype.itemsize)
    write_manifest(folder, tokenizer, len(ends), val_fraction)


def _tasks(parts: Iterable[Part]) -> Iterator[list[Part]]:
    task: list[Part] = []
    size = 0
    for part in parts:
        task.append(part)
        size += len(part[0]) or 1
        if size >= TASK:
            yield task
            task, size = [], 0
    if task:
        yield task


def _encoded(tasks: Iterable[list[Part]], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each task's ids and where documents end in them. Threads suffice: tokenizers release the interpreter's lock."""
    start, end = np.array(tokenizer.prefix, np.uint32), np.array([tokenizer.end_of_text], np.uint32)

    def ids_of(text: str, continues: bool) -> np.ndarray:
        ids = tokenizer.encode_piece(text, continues) if text else end
        return np.concatenate([start, ids]) if len(start) and not continues else ids

    def encode(task: list[Part]) -> tuple[np.ndarray, np.ndarray]:
        arrays = [ids_of(*part) for part in task]
        return np.concatenate(arrays), np.cumsum(list(map(len, arrays)))[[part == END for part in task]]

    with concurrent.futures.ThreadPoolExecutor(cores()) as pool:
        running: collections.deque[concurrent.futures.Future] = collections.deque()
        for task in tasks:
            running.append(pool.submit(encode, task))
            if len(running) > 4 * cores():
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _move_out(folder: Path, starts: np.ndarray, stops: np.ndarray) -> None:
    """Moves these byte ranges of train.bin to val.bin, and closes the gaps in place."""
    path = folder / "train.bin"
    with open(path, "rb") as source, open(path, "r+b") as train, open(folder / "val.bin", "wb") as val:
        edges = [*np.column_stack([starts, stops]).ravel().tolist(), os.path.getsize(path)]
        source.seek(edges[0])
        train.seek(edges[0])
        for index, edge in enumerate(edges[1:]):
            while block := source.read(min(COPY, edge - source.tell())):
                (train if index % 2 else val).write(block)
        train.truncate()
