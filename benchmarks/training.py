"""Times a training run through the command line. Its speed is read from metrics.jsonl, so data and logging count."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxgpt.config import Config
from jaxgpt.runs.folder import read_record
from jaxgpt.runs.metrics import read_metrics


def time_jaxgpt(experiment: str, changes: dict[str, object], timings: int, steps: int) -> tuple[dict, Config]:
    total = timings * steps
    changes = changes | {"train.steps": total, "train.log_every": steps, "train.eval_tokens": 1}
    changes |= {"train.eval_every": total, "train.save_every": total}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxgpt.main", f"--config={experiment}", f"--workdir={folder}", "--json"]
        command += [f"--config.{name}={value}" for name, value in changes.items()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        lines = [line for line in read_metrics(Path(folder)) if "loss" in line and line["step"] % steps == 0]
        config = read_record(Path(folder)).config
    speeds = [line["tokens_per_s"] for line in lines]
    mfu_per_speed = lines[-1].get("mfu", 0) / speeds[-1]
    return {"speeds": speeds, "mfu_per_speed": mfu_per_speed, **json.loads(done.stdout)}, config
