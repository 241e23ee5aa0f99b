"""A checksum of every file of a checkpoint. orbax itself restores a flipped byte with no complaint."""

import concurrent.futures
import json
import zlib
from pathlib import Path

from etils import epath

from jaxgpt.files import write_whole

MANIFEST = "checksums.json"


def write(checkpoint: epath.Path) -> None:
    depth = len(Path(str(checkpoint).removeprefix("gs://")).parts)  # a walk of a bucket leaves the scheme out
    files = [Path(str(top / name).removeprefix("gs://")) for top, _, names in checkpoint.walk() for name in names]
    sums = _sums(checkpoint, sorted("/".join(file.parts[depth:]) for file in files))
    if not sums or not all(sums.values()):
        raise OSError(f"{checkpoint} cannot be read back")
    write_whole(checkpoint / MANIFEST, json.dumps(sums, separators=(",", ":")))


def damage(checkpoint: epath.Path) -> str | None:
    """What is wrong with it, if anything is."""
    try:
        stored = dict(json.loads((checkpoint / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return f"{MANIFEST} is missing or has changed"
    for name, found in _sums(checkpoint, list(stored)).items():
        if found != stored[name]:
            return f"{name} {'has changed' if found else 'is missing'}"
    return None


def _sums(checkpoint: epath.Path, names: list[str]) -> dict[str, str]:
    """Each file's length and CRC-32, or nothing where it is missing."""

    def one(name: str) -> str:
        length = crc = 0
        if not (checkpoint / name).exists():
            return ""
        with (checkpoint / name).open("rb") as file:
            while block := file.read(2**24):
                length, crc = length + len(block), zlib.crc32(block, crc)
        return f"{length}:{crc:08x}"

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(one, names), strict=True))
