"""A conversation as ids, through the model's own chat template in Jinja's sandbox."""

import datetime
import functools
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from jaxgpt.errors import UserError, suggest, summary
from jaxgpt.tokenizer.base import Tokenizer, checked_text, pieces

Message = Mapping[str, str]
Spans = list[tuple[list[int], bool]]  # runs of ids, and whether each is an answer

ROLES = ("user", "assistant", "system", "developer", "tool", "function", "ipython")
_PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_FENCE = uuid.uuid4().hex  # stands around a control token's name in a message


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With a plain template, if it has none."""
    if tokenizer.chat_template:
        return tokenizer
    return tokenizer.with_template("{{ bos_token }}" * bool(tokenizer.prefix) + _PLAIN)


def turn_starts(tokenizer: Tokenizer) -> list[str]:
    """Where an answer is over although the model wrote no end mark. Other templates have control tokens for that."""
    return ["\n\nUser:\n"] * (tokenizer.chat_template or "").endswith(_PLAIN)


def check_chats(tokenizer: Tokenizer) -> None:
    if not tokenizer.chat_template:
        raise UserError("This model has no chat template. Use `generate` with it, or fine-tune it on messages.")


def check_messages(messages: Any) -> None:
    if not (isinstance(messages, Sequence) and messages) or not all(
        isinstance(m, Mapping) and isinstance(m.get("content"), str) and isinstance(m.get("role"), str)
        for m in messages
    ):
        raise UserError('Give a list of messages, each like {"role": "user", "content": "Hello"}.')
    for role in (message["role"] for message in messages if message["role"] not in ROLES):
        raise UserError(f"A message has the role {role!r}. {suggest(role, ROLES)}")


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """Up to the start of the assistant's answer. The name of a control token in a message stays text."""
    return _ids(tokenizer, _render(tokenizer, _fenced(tokenizer, messages), asks=True), continues=False)


def encode_answers(tokenizer: Tokenizer, messages: Sequence[Message]) -> Iterator[Spans]:
    """Each answer with its end mark, after just what `encode_chat` puts before it.

    That is one sequence, unless the template rewrites earlier turns. Then a new one starts wherever it does.
    """
    messages, spans, written = _fenced(tokenizer, messages), Spans(), ""
    for n in (n for n, message in enumerate(messages) if n and message["role"] == "assistant"):
        answered = _render(tokenizer, messages[: n + 1], asks=False)
        asked = os.path.commonprefix([_render(tokenizer, messages[:n], asks=True), answered])  # noqa: RUF071
        if not asked.startswith(written):
            yield spans
            spans, written = [], ""
        answer = _ids(tokenizer, answered[len(asked) :], continues=True)
        if tokenizer.stop_ids.isdisjoint(answer):
            answer.append(tokenizer.end_of_text)
        end = 1 + max(i for i, token in enumerate(answer) if token in tokenizer.stop_ids)
        question = _ids(tokenizer, asked[len(written) :], continues=bool(written))
        spans += [(question, False), (answer[:end], True), (answer[end:], False)]
        written = answered
    yield spans


def _fenced(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    check_messages(messages)
    controls = tokenizer.control_pattern
    return [
        m | {"content": controls.sub(rf"{_FENCE}\g<0>{_FENCE}", checked_text(m["content"]))}
        for m in map(dict, messages)
    ]


def _ids(tokenizer: Tokenizer, text: str, continues: bool) -> list[int]:
    ids: list[int] = []
    for n, part in enumerate(text.split(_FENCE)):
        for piece in pieces([part]):
            encode = tokenizer.encode_piece if n % 2 else tokenizer.encode_with_controls
            ids += encode(piece, continues or bool(ids)).tolist()
    return ids


def _render(tokenizer: Tokenizer, messages: Sequence[Message], asks: bool) -> str:
    try:
        template = _compiled(tokenizer.chat_template)
        return template.render(messages=messages, add_generation_prompt=asks, **tokenizer.named_tokens)
    except Exception as error:  # a template is a program, and may fail in any way
        raise UserError(f"The chat template of {tokenizer.name} failed: {summary(error)}") from error


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    # transformers' `generation` blocks only mark text for training.
    return sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", source))
