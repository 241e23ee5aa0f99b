"""Write text with a model: a run folder, a Hugging Face folder or a hub name.

jaxgpt generate runs/tiny --prompt="def " --max_new_tokens=300
jaxgpt generate openai-community/gpt2 --prompt=Once --prompt="In 1850"
"""

import dataclasses
import time

from absl import flags

from jaxgpt.cli import cluster, models
from jaxgpt.cli.arguments import new_flags, parse, show, write
from jaxgpt.console import console, log

FLAGS = new_flags()
flags.DEFINE_multi_string("prompt", None, "Text to continue; repeat it for a batch. Default: a new document.", FLAGS)
models.define_generation_flags(FLAGS)
models.define_model_flags(FLAGS)
cluster.define_flags(FLAGS)


def main(arguments: list[str]) -> int:
    name = models.one_model(parse(FLAGS, arguments), 'jaxgpt generate runs/tiny --prompt="Once upon"')
    prompts, options = FLAGS.prompt or [""], models.generation_options(FLAGS)
    cluster.join(FLAGS)
    source = models.open_source(name, FLAGS)
    for prompt in prompts:
        source.prompt_ids(prompt)
    lm = models.load_source(source, FLAGS)

    began = time.perf_counter()
    if len(prompts) == 1 and not FLAGS.json:
        write(prompts[0])
        for piece in lm.stream(prompts[0], **options):
            write(piece)
        write("\n")
    else:
        with console.status("Writing"):
            completions = lm.generate(prompts, **options)
        texts = [prompt + completion.text for prompt, completion in zip(prompts, completions, strict=True)]
        show(FLAGS, [dataclasses.asdict(completion) for completion in completions], "\n\n-----\n\n".join(texts))
    log(f"Written in {time.perf_counter() - began:.1f} s, with any compiling", "dim")
    return 0
