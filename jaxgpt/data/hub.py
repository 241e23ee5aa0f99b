"""The files of `hf://datasets/OWNER/NAME[@REVISION][/PATH]`, downloaded into the hub client's cache."""

import concurrent.futures
import glob
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxgpt.caches import cache_folder, digest_of
from jaxgpt.console import counting, gibibytes, log, plural
from jaxgpt.data.tokens import MANIFEST
from jaxgpt.errors import UserError, summary
from jaxgpt.files import write_whole
from jaxgpt.tokenizer import FILE_NAME

_ABOUT = re.compile(r"\..*|readme\..*|licen[cs]e.*|dataset_(dict|infos?)\.json|state\.json", re.IGNORECASE)
_TRAIN, _HELD_OUT = (
    re.compile(rf"(?<![a-z])({words})(?![a-z])") for words in ("train", "test|dev|val|valid|validation")
)


def dataset_files(source: str, of_a_folder: Callable[[list[Path]], list[Path]]) -> list[Path]:
    """If the hub gives no answer, those of the last whole download."""
    if not re.match(r"hf://datasets/[^/*?\[]+/[^/*?\[]+(/|$)", source):
        raise UserError(f"{source} names no data set. Write it as hf://datasets/OWNER/NAME, with any path after that.")
    listing = cache_folder("datasets") / digest_of(source)
    try:
        files = _download(source, of_a_folder)
    except UserError:
        raise
    except Exception as error:  # the client raises those of several libraries
        files = list(map(Path, json.loads(listing.read_bytes()))) if listing.exists() else []
        if files and all(map(Path.exists, files)):
            log(f"The hub did not give {source}, so the copy from before is used.", "yellow")
            return files
        raise UserError(
            f"{source} cannot be downloaded ({summary(error)[:120]}).\n"
            "Check its name and the network. For a private or gated data set, run `hf auth login`."
        ) from error
    listing.parent.mkdir(parents=True, exist_ok=True)
    write_whole(listing, json.dumps(list(map(str, files))))
    return files


def _download(source: str, of_a_folder: Callable[[list[Path]], list[Path]]) -> list[Path]:
    import huggingface_hub as client
    import huggingface_hub.utils

    hub, path = client.HfFileSystem(skip_instance_cache=True), source.removeprefix("hf://").rstrip("/")
    where = hub.resolve_path(path)
    found = hub.glob(path, detail=True) if glob.has_magic(path) else hub.find(path, detail=True)
    sizes = {Path(hub.resolve_path(name).path_in_repo): i["size"] for name, i in found.items() if i["type"] == "file"}
    names = sorted(sizes)
    if not glob.has_magic(path) and names != [Path(where.path_in_repo)]:
        names = _chosen(names, Path(where.path_in_repo), of_a_folder)
    if not names:
        raise UserError(f"Nothing that can be read matches {source!r}. Give a file, a folder or a quoted glob in it.")
    named: dict[str, Any] = {"repo_type": "dataset", "revision": where.revision}
    (cache := Path(client.constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
    new = sum(sizes[n] for n in names if not client.try_to_load_from_cache(where.repo_id, n.as_posix(), **named))
    if new > (free := shutil.disk_usage(cache).free):
        raise UserError(f"{source} needs {gibibytes(new)}, and {cache} has {gibibytes(free)} free. Name a part of it.")

    def fetch(name: Path) -> Path:
        copy = client.hf_hub_download(where.repo_id, name.as_posix(), **named)
        advance(sizes[name])
        return Path(copy)

    progress = counting(f"Downloading {plural(len(names), 'file')}", sum(map(sizes.__getitem__, names)))
    with progress as advance, client.utils.disable_progress_bars(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(fetch, names))


def _chosen(names: list[Path], folder: Path, of_a_folder: Callable[[list[Path]], list[Path]]) -> list[Path]:
    """A data set's folder also holds its description, and often its test split."""
    prepared = [folder / name for name in (MANIFEST, FILE_NAME, "train.bin", "val.bin")]
    if set(prepared) <= set(names):
        return prepared
    names = of_a_folder([name for name in names if not any(map(_ABOUT.fullmatch, name.parts))])
    inner = {name: str(name.relative_to(folder)).lower() for name in names if name.suffix not in (".bin", ".npy")}
    held_out = [name for name, words in inner.items() if _HELD_OUT.search(words)]
    if not held_out or not any(map(_TRAIN.search, inner.values())):
        return names
    log(f"Leaving out {plural(len(held_out), 'file')} of other splits than train, such as {held_out[0]}.")
    return sorted(set(names) - set(held_out))
