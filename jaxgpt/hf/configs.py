"""Between a transformers `config.json` and a Model, by a family's table."""

from typing import Any

from jaxgpt.config import Config, Model, override, to_dict
from jaxgpt.config.codec import flatten
from jaxgpt.errors import UserError
from jaxgpt.hf.families import FAMILIES, INERT, VALUES, Family

_TRAINING_ONLY = {"dropout", "attention.dropout", "init_std", "kernels"}


def read_config(fields: dict[str, Any], name: str) -> tuple[Family, Model]:
    family = FAMILIES.get(str(fields.get("model_type")))
    if family is None:
        raise UserError(
            f"{name} has model_type {fields.get('model_type')!r}, an architecture that jaxgpt does not implement. "
            f"It reads {', '.join(FAMILIES)}."
        )
    stored = {key: value for key, value in fields.items() if key not in INERT | family.inert and key[:1] != "_"}
    stored = _with_flat_rope(stored, name)
    unknown = [
        f"{key}={value!r:.60}"
        for key, value in stored.items()
        if key not in family.fields and value is not None and not _has_fixed_value(family, key, value)
    ]
    if unknown:
        raise UserError(f"The config of {name} has {', '.join(unknown)}, which jaxgpt does not implement.")

    changes: dict[str, Any] = {}
    for key, (options, default) in family.fields.items():
        value = stored.get(key, default)
        if value is None and options == "vocab":
            raise UserError(f"The config of {name} has {key}=null. Give the number of ids.")
        if key in VALUES and (value := VALUES[key].get(str(value))) is None:
            raise UserError(f"The config of {name} has {key}={stored[key]!r}; jaxgpt has {', '.join(VALUES[key])}.")
        changes |= {f"model.{option}": value for option in options.split()}
    try:
        return family, override(Config(model=family.base), changes).model.resolved()
    except UserError as error:
        raise UserError(f"The config of {name} cannot be used: {error}") from None


def write_config(model: Model, families: list[Family]) -> tuple[Family, dict[str, Any], Model]:
    """The family that holds `model` best, its config, and the model that this describes.

    That one may have biases which `model` lacks. They are stored as zeros.
    """
    ours = flatten(to_dict(model.resolved()))
    fits, obstacles = [], {}
    for family in families:
        fields = _fields(ours, family)
        try:
            theirs = read_config(fields, family.model_type)[1]
        except UserError:  # a size that the family derives does not come out whole
            theirs = family.base
        back = flatten(to_dict(theirs))
        settable = {option for options, _ in family.fields.values() for option in options.split()}
        changed = [key for key in ours if key not in _TRAINING_ONLY and back.get(key, ours[key]) != ours[key]]
        lost = [key for key in changed if not (key.endswith("bias") and back[key]) and key not in settable]
        lost += ["heads"] if family.whole_heads and model.width % model.heads else []
        if lost:
            obstacles[family.model_type] = ", ".join(f"model.{key}={ours[key]}" for key in lost)
        else:
            fits.append((len(changed), family, fields, theirs))
    if not fits:
        nearest = sorted(obstacles, key=lambda name: obstacles[name].count(","))[:2]
        reasons = "; ".join(f"{name} cannot have {obstacles[name]}" for name in nearest)
        raise UserError(f"No transformers family can express this model.\nOf the nearest, {reasons}.")
    return min(fits, key=lambda fit: fit[0])[1:]


def _fields(ours: dict[str, Any], family: Family) -> dict[str, Any]:
    fields: dict[str, Any] = {"architectures": [family.architecture], "model_type": family.model_type}
    scaling = {}
    for key, (options, default) in family.fields.items():
        value = max(ours.get(option, default) for option in options.split())  # of two biases, whichever is on
        value = next((name for name, meaning in VALUES.get(key, {}).items() if meaning == value), value)
        if key.startswith("rope_scaling."):
            scaling[key.removeprefix("rope_scaling.")] = value
        else:
            fields[key] = value
    # In the older form, which transformers 4 and 5 and most other programs read.
    return fields | ({"rope_scaling": {"rope_type": "llama3", **scaling}} if scaling.get("factor", 1) != 1 else {})


def _with_flat_rope(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """transformers 5 saves `rope_parameters`; older files have `rope_theta` and `rope_scaling`."""
    older, newer = fields.pop("rope_scaling", None), fields.pop("rope_parameters", None)
    if not isinstance(older or newer or {}, dict):
        raise UserError(f"The config of {name} has RoPE settings of {older or newer!r}, which is not a JSON object.")
    rope = dict(older or newer or {})
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "llama3"):
        key = "rope_scaling" if older else "rope_parameters"
        raise UserError(f"The config of {name} has {key} of rope_type {kind!r}; jaxgpt has default and llama3.")
    fields |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return fields | {f"{'rope_scaling' if kind == 'llama3' else 'rope_parameters'}.{k}": v for k, v in rope.items()}


def _has_fixed_value(family: Family, key: str, value: Any) -> bool:
    return key in family.fixed and all(v == family.fixed[key] for v in (value if isinstance(value, list) else [value]))
