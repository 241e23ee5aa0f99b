"""Writing files and folders that are either whole or absent."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxgpt.errors import UserError
from jaxgpt.remote import is_remote


def local_folder(name: str | os.PathLike) -> Path:
    if re.match(r"\w+://", os.fspath(name)):
        raise UserError(f"{name} is not a local folder, which --out must be. Copy it there afterwards.")
    return Path(name).expanduser()


def json_text(document: object) -> str:
    """Strict JSON has no word for infinity, which a model with no smoothing scores, but readers take 1e999 for it."""
    return re.sub(r'("(?:[^"\\]+|\\.)*+")|Infinity', lambda match: match[1] or "1e999", json.dumps(document))


def write_whole(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, whenever this process dies."""
    if is_remote(path):  # an object appears whole by itself
        path.write_text(text, encoding="utf-8")
        return
    draft = Path(path).with_name(f".{path.name}.partial")
    with open(draft, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def check_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already and holds other files. Choose a new or empty folder for --out.")


def remover(folder: Path) -> Callable[[], None]:
    """Asked for before `folder` is made. It removes that, and the parents made for it that hold nothing else."""
    new_parents = [parent for parent in folder.absolute().parents if not parent.exists()]

    def remove() -> None:
        with contextlib.suppress(OSError):  # renamed first, so that no other process finds a part of it
            shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex[:8]}.removed")))
        with contextlib.suppress(OSError):  # at the first that holds anything
            for parent in new_parents:
                parent.rmdir()

    return remove


@contextlib.contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """A draft folder, whose files become those of `folder` if the block ends well, and otherwise leave no trace."""
    folder = folder.resolve()
    existed = folder.is_dir()  # it may be a mount, or someone's working directory, so it is filled and not replaced
    draft = (folder if existed else folder.parent) / f".{folder.name}.{uuid.uuid4().hex[:8]}.partial"
    remove = remover(draft)
    draft.mkdir(parents=True)
    try:
        yield draft
        if existed:
            for path in list(draft.iterdir()):
                path.rename(folder / path.name)
        else:
            draft.rename(folder)
    finally:
        remove()
