"""Write text with a trained model.

jaxgpt generate runs/tiny --prompt="def " --max_new_tokens=300
jaxgpt generate runs/books --prompt=Once --prompt="In 1850" --temperature=0
"""

import dataclasses
import time

from absl import flags

from jaxgpt.cli.arguments import new_flags, parse, show
from jaxgpt.console import console, log, plural
from jaxgpt.errors import UserError

FLAGS = new_flags()
flags.DEFINE_multi_string("prompt", None, "Text to continue; repeat it for a batch. Default: a new document.", FLAGS)
flags.DEFINE_integer("max_new_tokens", 200, "The most tokens to write for each prompt.", flag_values=FLAGS)
flags.DEFINE_float("temperature", 0.8, "0 is greedy; more gives more variety.", flag_values=FLAGS)
flags.DEFINE_integer("top_k", None, "Draw only from the K likeliest tokens.", flag_values=FLAGS)
flags.DEFINE_float("top_p", 1.0, "Draw only from the likeliest tokens that add up to P.", flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "The same seed gives the same text.", flag_values=FLAGS)
flags.DEFINE_bool("cache", True, "Read the whole text again for each token, to see what the KV cache saves.", FLAGS)
flags.DEFINE_string("checkpoint", "latest", "latest, best or a step.", FLAGS)
flags.DEFINE_string("dtype", None, "float32 or bfloat16. Default: float32 on CPU, else bfloat16.", FLAGS)


def main(arguments: list[str]) -> int:
    words = parse(FLAGS, arguments)
    if len(words) != 1:
        raise UserError(
            'Name one run folder, and quote a prompt with spaces: jaxgpt generate RUN --prompt="Once upon".'
        )

    from jaxgpt.api import load

    lm = load(words[0], checkpoint=FLAGS.checkpoint, dtype=FLAGS.dtype)
    prompts = FLAGS.prompt or [""]
    options = {
        name: getattr(FLAGS, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "cache")
    }
    began = time.perf_counter()
    with console.status("Writing"):
        completions = lm.generate(prompts, **options)
    seconds, tokens = time.perf_counter() - began, sum(len(completion.tokens) for completion in completions)
    texts = [prompt + completion.text for prompt, completion in zip(prompts, completions, strict=True)]
    show(FLAGS, [dataclasses.asdict(completion) for completion in completions], "\n\n-----\n\n".join(texts))
    log(f"{plural(tokens, 'token')} in {seconds:.1f} s with compiling, from the checkpoint of step {lm.step}", "dim")
    return 0
