"""Experiment files: Python whose `get_config()` returns a Config."""

import runpy
import sys
import traceback
from pathlib import Path

from jaxgpt.config.presets import PRESETS
from jaxgpt.config.schema import Config
from jaxgpt.errors import UserError, suggest


def shipped_experiments() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package, and a checkout beside it.
    folder = package / "experiments" if (package / "experiments").is_dir() else package.parent / "experiments"
    return {path.stem: path for path in sorted(folder.glob("*.py")) if path.stem != "ladder"}  # which is a program


def load_experiment(name: str) -> Config:
    """The config of a file, or of a shipped experiment or a preset by its bare name."""
    if name in PRESETS:
        return PRESETS[name]()
    shipped = shipped_experiments()
    path = shipped.get(name, Path(name).expanduser())
    if not path.is_file():
        raise UserError(
            f"No experiment file or shipped experiment is named {name}. {suggest(path.stem, shipped | PRESETS)}"
        )
    if path.suffix == ".json":
        raise UserError(f"{path} is not an experiment, which is a Python file. To resume a run, repeat its command.")
    if str(path.parent.resolve()) not in sys.path and path not in shipped.values():
        sys.path.append(str(path.parent.resolve()))  # so that it can import the files beside it
    try:
        config = runpy.run_path(str(path), run_name=path.stem).get("get_config", lambda: None)()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{where}: {cause}") from error
    if not isinstance(config, Config):
        raise UserError(f"{path} must define get_config(), which returns a jaxgpt.config.Config.")
    return config
