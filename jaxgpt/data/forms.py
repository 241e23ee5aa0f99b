"""What a source's records are: texts, pairs of a prompt and a response, or conversations."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxgpt.console import log
from jaxgpt.data.readers import RECORDS, Reader, Record, find_field, suffix
from jaxgpt.data.tokens import FIRST, SCORED
from jaxgpt.errors import UserError, located
from jaxgpt.tokenizer import Tokenizer
from jaxgpt.tokenizer.chat import Spans, check_messages, encode_answers, for_chat

_USUAL = [("messages",), ("prompt", "response"), ("prompt", "completion"), ("instruction", "input", "output")]


class Example(NamedTuple):
    texts: list[str]  # all that it says; none if it has no answer
    encode: Callable[[Tokenizer], np.ndarray]  # to ids that carry the marks FIRST and SCORED


@dataclasses.dataclass(frozen=True)
class Content:
    """Files of text, and how to read them."""

    files: Sequence[Path]
    fields: tuple[str, ...]
    kind: str  # "documents", "pairs" or "conversations"
    reader: Reader

    def suited(self, tokenizer: Tokenizer) -> Tokenizer:
        return for_chat(tokenizer) if self.kind == "conversations" else tokenizer

    def examples(self, file: Path) -> Iterator[Example]:
        read = _pair if self.kind == "pairs" else _conversation
        return (read(record, *self.fields) for record in self.reader.records(file, self.fields))

    def texts(self, file: Path) -> Iterator[str]:
        """What a tokenizer that is made from the data must be able to write."""
        if self.kind == "documents":
            return (block for document in self.reader.documents(file, *self.fields) for block in document)
        frame = ["System:\nUser:\nAssistant:\n"] * (self.kind == "conversations")
        return itertools.chain(frame, (text for example in self.examples(file) for text in example.texts))


def open_content(files: Sequence[Path], field: str = "text", encoding: str = "utf-8") -> Content:
    """The first record shows what kind they all are. The start of every file is read, so that mistakes show early."""
    reader = Reader(encoding)
    first = next((record for file in files if suffix(file) in RECORDS for record in reader.records(file)), None)
    if first is None and all(suffix(file) in RECORDS for file in files):
        raise UserError(f"{files[0]} is empty: it holds no records. Give a file that does.")
    content = Content(files, *(_form(first, field) if first else ((field,), "documents")), reader)
    for file in files:
        if content.kind != "documents" or suffix(file) in RECORDS:
            list(itertools.islice(content.texts(file), 2))
    return content


def _form(record: Record, field: str) -> tuple[tuple[str, ...], str]:
    def has(fields: tuple[str, ...]) -> bool:
        return all(find_field(name, list(record.fields)) for name in fields)

    usual = next(filter(has, _USUAL), None) if field == "text" else None
    if has((field,)):
        fields: tuple[str, ...] = (field,)
        if usual:
            log(f"Reading each record's text. To score only the answers, give the field as {','.join(usual)}.")
    else:
        fields = usual or tuple(field.split(","))
    if len(fields) > 1:
        return fields, "pairs"
    return fields, "conversations" if isinstance(record.get(*fields), list) else "documents"


def _pair(record: Record, *fields: str) -> Example:
    # A spreadsheet's cell is text, and the same answer in JSON or Parquet may be a number.
    *parts, response = (
        str(value) if type(value := record.get(field)) in (int, float) else record.checked(value, field)
        for field in fields
    )
    prompt = "\n\n".join(filter(None, parts))

    def spans(tokenizer: Tokenizer) -> list[Spans]:
        answer = [*tokenizer.encode(response, continues=bool(prompt)).tolist(), tokenizer.end_of_text]
        return [[(tokenizer.encode_prompt(prompt), False), (answer, True)]]

    return Example([prompt, response] if response else [], functools.partial(_marked, record, spans))


def _conversation(record: Record, field: str) -> Example:
    messages = record.get(field)
    if isinstance(messages, list):
        messages = [m | {"role": str(m.get("role")).strip().lower()} if isinstance(m, dict) else m for m in messages]
    if messages := messages or []:
        with located(record.where):
            check_messages(messages)
    texts = [record.checked(message["content"], field) for message in messages]
    is_answered = any(message["role"] == "assistant" for message in messages[1:])
    spans = functools.partial(encode_answers, messages=messages)
    return Example(texts * is_answered, functools.partial(_marked, record, spans))


def _marked(record: Record, sequences: Callable, tokenizer: Tokenizer) -> np.ndarray:
    arrays = []
    with located(record.where):
        for spans in sequences(tokenizer):
            ids = np.concatenate([np.array(ids, np.uint32) | np.uint32(SCORED * scored) for ids, scored in spans])
            ids = ids[: np.flatnonzero(ids & SCORED)[-1] + 1]
            ids[0] |= FIRST
            arrays.append(ids)
    return np.concatenate(arrays)
