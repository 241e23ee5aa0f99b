"""Writes the tables of docs/config.md from the config classes and the comments on their fields.

python docs/make_config.py
"""

import dataclasses
import inspect
import re
import typing
from collections.abc import Iterator
from pathlib import Path

from jaxgpt import config
from jaxgpt.config.sections import Section, Variant

PAGE = Path(__file__).with_name("config.md")
MARK = "<!-- What follows is written by make_config.py. -->\n"


def table(section: type) -> Iterator[str]:
    """Of the fields that this class declares itself."""
    source, own = inspect.getsource(section), inspect.get_annotations(section)
    if fields := [field for field in dataclasses.fields(section) if field.name in own]:
        yield "\n| Field | Default | Meaning |\n| --- | --- | --- |"
    for field in fields:
        comment = re.search(rf"^    {field.name}: [^#\n]*(?:# (.*))?$", source, re.MULTILINE)[1] or ""
        kind, default = own[field.name], field.default
        if isinstance(default, Section):
            if not isinstance(default, Variant):
                continue
            default = default.kind
        choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
        meaning = "; ".join(filter(None, [", ".join(f"`{choice}`" for choice in choices), comment]))
        yield f"| `{field.name}` | {'' if default == () else f'`{default}`'} | {meaning} |"


def described(name: str, section: type) -> Iterator[str]:
    yield f"\n## {name}"
    is_family = issubclass(section, Variant)
    for member in [section, *(section.kinds.values() if is_family else ())]:
        if member.__module__.startswith("jaxgpt."):
            if member is not section:
                base = member.__bases__[0]
                yield f"\n### {member.kind} (`{member.__name__}`)" + f", with the fields of {base.__name__}" * (
                    base is not section
                )
            if not member.__doc__.startswith(f"{member.__name__}("):  # which a dataclass writes if there is none
                yield "\n" + inspect.cleandoc(member.__doc__)
            yield from table(member)


def page() -> str:
    sections = {
        "The top level": config.Config, "model": config.Model, "model.attention": config.Attention,
        "model.mlp": config.FeedForward, "model.norm": config.Norm, "model.positions": config.Positions,
        "data": config.Data, "train": config.Train, "optimizer": config.Optimizer, "lora": config.Lora,
        "mesh": config.Mesh,
    }  # fmt: skip
    lines = [line for name, section in sections.items() for line in described(name, section)]
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
