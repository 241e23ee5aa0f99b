"""Times scoring beside transformers, on the CPU in float32 or on one GPU in bf16.

    python benchmarks/scoring.py --text=wikitext2_test.txt --cloze=lambada.jsonl

jaxgpt runs through `lm.evaluate`. The sides take turns, each in a process of its own.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from absl import app, flags
from machine import accelerator, apart, hardware, report, use_one_device

MODEL = flags.DEFINE_string("model", "openai-community/gpt2", "A Hugging Face folder or a hub name.")
TEXT = flags.DEFINE_string("text", None, "A text file, for perplexity.", required=True)
CLOZE = flags.DEFINE_string("cloze", None, "JSON Lines of passages, as in LAMBADA.")
TIMINGS = flags.DEFINE_integer("timings", 2, "Timings in one turn, after one that warms up.")
ROUNDS = flags.DEFINE_integer("rounds", 2, "Turns for each side.")

LENGTH = 1024

# Each job does its work and returns how many tokens or examples that was, and a result that both sides should share.
Jobs = dict[str, Callable[[], tuple[int, float]]]


def jaxgpt_jobs(work: dict) -> Jobs:
    import jaxgpt

    lm = jaxgpt.load(work["model"])

    def perplexity() -> tuple[int, float]:
        result = lm.evaluate("perplexity", work["text"], length=LENGTH, limit=work["windows"])
        return result["tokens"], result["perplexity"]

    def cloze() -> tuple[int, float]:
        result = lm.evaluate("cloze", work["cloze"], limit=work["examples"])
        return result["examples"], result["perplexity"]

    return chosen(work, perplexity, cloze)


def transformers_jobs(work: dict) -> Jobs:
    import torch
    import transformers
    from torch.nn.functional import cross_entropy

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    device, dtype = ("cuda", torch.bfloat16) if work["gpu"] else ("cpu", torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype).to(device)
    encode = transformers.AutoTokenizer.from_pretrained(work["model"]).encode
    ids = torch.tensor(encode(Path(work["text"]).read_text("utf-8"), add_special_tokens=False), device=device)

    def perplexity() -> tuple[int, float]:
        windows, nats = ids.unfold(0, LENGTH + 1, LENGTH)[: work["windows"]], 0
        for batch in windows.split(16 if work["gpu"] else 1):
            logits = model(batch[:, :-1], use_cache=False).logits
            nats += cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten(), reduction="sum")
        return len(windows) * LENGTH, torch.exp(nats / len(windows) / LENGTH).item()

    def cloze() -> tuple[int, float]:
        """Sorted by length, and with logits only where they are scored."""
        with open(work["cloze"], encoding="utf-8") as file:
            texts = [json.loads(line)["text"] for line in itertools.islice(file, work["examples"])]
        pairs = sorted(((encode(t), len(encode(t.rpartition(" ")[0]))) for t in texts), key=lambda pair: len(pair[0]))
        size, nats = 128 if work["gpu"] else 8, 0
        for batch in (pairs[n : n + size] for n in range(0, len(pairs), size)):
            rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row, _ in batch], batch_first=True).to(device)
            hidden = model.base_model(rows[:, :-1], use_cache=False).last_hidden_state
            places = torch.tensor([(n, t) for n, (row, start) in enumerate(batch) for t in range(start, len(row))]).T
            logits = model.lm_head(hidden[places[0], places[1] - 1])
            nats += cross_entropy(logits.float(), rows[places[0], places[1]], reduction="sum")
        return len(texts), torch.exp(nats / len(texts)).item()

    return chosen(work, perplexity, cloze)


def chosen(work: dict, perplexity: Callable, cloze: Callable) -> Jobs:
    return {"perplexity (tokens/s)": perplexity} | ({"cloze (examples/s)": cloze} if work["cloze"] else {})


def turn(make_jobs: Callable[[dict], Jobs], work: dict, timings: int) -> dict[str, tuple[list[float], float]]:
    results = {}
    for name, job in make_jobs(work).items():
        speeds = []
        for _ in range(timings + 1):
            began = time.perf_counter()
            count, result = job()
            speeds.append(count / (time.perf_counter() - began))
        results[name] = speeds[1:], result
    return results


def main(argv: list[str]) -> None:
    use_one_device()
    gpu = apart(accelerator)
    work = {"model": MODEL.value, "text": TEXT.value, "cloze": CLOZE.value, "gpu": bool(gpu)}
    work |= {"windows": 256, "examples": 2000} if gpu else {"windows": 6, "examples": 100}

    sides = {"jaxgpt": jaxgpt_jobs, "transformers": transformers_jobs}
    turns: dict[str, list[dict]] = {side: [] for side in sides}
    for side in list(sides) * ROUNDS.value:
        print(f"Timing {side}", file=sys.stderr)
        turns[side].append(apart(turn, sides[side], work, TIMINGS.value))

    print(f"{MODEL.value} on {hardware(gpu)}, transformers {version('transformers')}")
    for name in turns["jaxgpt"][0]:
        results = " and ".join(f"{turns[side][0][name][1]:.3f}" for side in sides)
        report(
            f"{name}; perplexity {results}",
            {side: [s for done in turns[side] for s in done[name][0]] for side in sides},
        )


if __name__ == "__main__":
    app.run(main)
