"""From a data config to the tokens of a run. Raw text is prepared on first use and cached."""

import contextlib
import dataclasses
import hashlib
import shutil
from pathlib import Path

import filelock

from jaxgpt import hosts
from jaxgpt.caches import cache_folder
from jaxgpt.config import Data
from jaxgpt.console import log
from jaxgpt.data.builtin import builtin_files
from jaxgpt.data.prepare import prepare, texts
from jaxgpt.data.readers import find_files
from jaxgpt.data.tokens import FORMAT_VERSION, Prepared, TokenStream, is_prepared, open_prepared
from jaxgpt.errors import UserError
from jaxgpt.files import appearing_whole
from jaxgpt.remote import local_source
from jaxgpt.tokenizer import Tokenizer, make_tokenizer, read_tokenizer

Source = Path | list[Path]  # a prepared folder, or raw files


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: TokenStream
    val: TokenStream  # empty if nothing is held out

    @property
    def digests(self) -> dict[str, str]:
        """What stands for the content behind each config field."""
        return {
            "data.source": self.train.digest,
            "data.val_source": self.val.digest,
            "data.tokenizer": self.tokenizer.digest,
        }


def open_corpus(data: Data, length: int, drafts: contextlib.ExitStack) -> Corpus:
    """Newly prepared tokens enter the cache when `drafts` closes, and only if it closes with no error."""
    source, val_source = _sources(data)
    tokenizer = _tokenizer(data, source, val_source)

    def tokens(source: Source, val_fraction: float | None) -> Prepared:
        if isinstance(source, Path):
            return open_prepared(source)
        return _cached(source, tokenizer, data.field, val_fraction, drafts)

    if val_source is None:
        prepared = tokens(source, data.val_fraction)
        if data.val_fraction not in (None, prepared.val_fraction):
            raise UserError(f"{source} was split when it was prepared. Leave out data.val_fraction, or prepare again.")
        train, val = prepared.train, prepared.val
    else:
        if data.val_fraction:
            log("data.val_fraction has no effect beside a data.val_source.", "yellow")
        _warn_of_overlap(source, val_source)
        val, train = tokens(val_source, 0.0).whole, tokens(source, 0.0).whole  # the small one first, for its errors
    if len(train) <= length:
        raise UserError(
            f"{data.source or 'The built-in corpus'} is too short: it gives {len(train):,} training tokens, and one "
            f"window needs {length + 1:,}.\nGive more text, or a smaller --config.train.length."
        )
    if len(val) < 2 and (data.val_fraction or len(val) or val_source):
        raise UserError("The validation text is too short to score. Hold out more, or none with data.val_fraction=0.")
    return Corpus(tokenizer, train, val)


def tokenizer_of(data: Data) -> Tokenizer:
    """Looks at the data only if the tokenizer is made from it."""
    return _tokenizer(data, *_sources(data)) if data.tokenizer == "chars" else make_tokenizer(data.tokenizer)


def _sources(data: Data) -> tuple[Source, Source | None]:
    source = builtin_files() if data.source is None else _locate(data.source)
    return source, None if data.val_source is None else _locate(data.val_source)


def _locate(source: str) -> Source:
    path = Path(source := local_source(source)).expanduser()
    return path if is_prepared(path) else find_files(source)


def _tokenizer(data: Data, *sources: Source | None) -> Tokenizer:
    """That of the prepared folders, if there are any, since their ids mean nothing under another."""
    folders = [open_prepared(source).folder for source in sources if isinstance(source, Path)]
    stored = {folder: read_tokenizer(folder) for folder in folders}
    for folder, tokenizer in stored.items():
        if tokenizer.name != data.tokenizer:
            raise UserError(
                f"{folder} was prepared with the tokenizer {tokenizer.name}, and data.tokenizer is {data.tokenizer}. "
                f"Set --config.data.tokenizer={tokenizer.name}, or prepare it again."
            )
        if tokenizer.digest != stored[folders[0]].digest:
            raise UserError(f"{folders[0]} and {folder} have different vocabularies. Give one of them as raw text.")
    if stored:
        return stored[folders[0]]
    files = [file for source in sources if isinstance(source, list) for file in source]
    return make_tokenizer(data.tokenizer, texts(files, data.field))


def _cached(
    files: list[Path], tokenizer: Tokenizer, field: str, val_fraction: float | None, drafts: contextlib.ExitStack
) -> Prepared:
    # A copy can keep a file's size and modification time, but any write moves its change time.
    stamps = [(file.resolve(), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    key = repr((FORMAT_VERSION, stamps, tokenizer.digest, field, val_fraction))
    folder = cache_folder("tokens") / hashlib.sha256(key.encode()).hexdigest()[:24]
    if hosts.count() > 1:  # of the processes that share this cache, one prepares while the others wait
        drafts.enter_context(filelock.FileLock(folder.with_suffix(".lock"), is_singleton=True))
    with contextlib.suppress(UserError):
        return open_prepared(folder)
    shutil.rmtree(folder, ignore_errors=True)  # if it is there, it is damaged
    draft = drafts.enter_context(appearing_whole(folder, shared=True))
    prepare(files, draft, tokenizer, field, val_fraction)
    return open_prepared(draft)  # its memory maps outlive the renaming


def _warn_of_overlap(*sources: Source) -> None:
    train, val = ({path.resolve() for path in ([s] if isinstance(s, Path) else s)} for s in sources)
    if both := sorted(train & val):
        log(f"{both[0]} is in both data.source and data.val_source, so the validation loss will flatter.", "yellow")
