"""A conversation as ids, through the model's own chat template in Jinja's sandbox."""

import datetime
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from jaxgpt.errors import UserError, summary
from jaxgpt.tokenizer import Pretrained, Tokenizer, checked_text

Message = Mapping[str, str]


def chat_tokenizer(tokenizer: Tokenizer) -> Pretrained:
    if not isinstance(tokenizer, Pretrained) or not tokenizer.chat_template:
        raise UserError(
            "This model has no chat template. Use `generate` with it, or choose an instruction-tuned model."
        )
    return tokenizer


def encode_chat(tokenizer: Pretrained, messages: Sequence[Message]) -> list[int]:
    """Up to the start of the assistant's answer. The name of a control token in a message stays text."""
    if not messages or not all(
        isinstance(m, Mapping) and isinstance(m.get("content"), str) and "role" in m for m in messages
    ):
        raise UserError('Give a list of messages, each like {"role": "user", "content": "Hello"}.')
    fence = uuid.uuid4().hex
    controls = re.compile("|".join(map(re.escape, tokenizer.control_names)) or "(?!)")

    def fenced(text: str) -> str:
        return controls.sub(lambda name: fence + name[0] + fence, checked_text(text))

    ids: list[int] = []
    text = _render(tokenizer, [{**message, "content": fenced(message["content"])} for message in messages])
    for n, part in enumerate(text.split(fence)):
        ids += tokenizer.encode_piece(part, continues=n > 0, controls=n % 2 == 0).tolist()
    return ids


def _render(tokenizer: Pretrained, messages: Sequence[Message]) -> str:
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
    source = re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", tokenizer.chat_template or "")
    try:
        template = sandbox.from_string(source)
        return template.render(messages=messages, add_generation_prompt=True, **tokenizer.named_tokens)
    except Exception as error:  # a template is a program, and may fail in any way
        raise UserError(f"The chat template of {tokenizer.name} failed: {summary(error)}") from error
