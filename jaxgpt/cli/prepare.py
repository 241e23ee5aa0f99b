"""Tokenise text into a folder that data.source can name.

  jaxgpt prepare books/ notes.txt --out=data/books
  jaxgpt --config=gpt2_small --config.data.source=data/books

A SOURCE is a text, JSON Lines or Parquet file, a folder of them, or a glob.
Training does this by itself on first use, and caches the result.
"""

from absl import flags

from jaxgpt.cli.arguments import new_flags, parse, show
from jaxgpt.errors import UserError
from jaxgpt.files import local_folder

FLAGS = new_flags()
flags.DEFINE_string("out", None, "The folder to make.", FLAGS)
flags.DEFINE_string("tokenizer", "gpt2", "gpt2, gpt1, bytes, chars, or a MODEL's.", FLAGS)
flags.DEFINE_string("field", "text", "The field or column that holds the text.", FLAGS)
flags.DEFINE_float("val_fraction", None, "The part held out. Default: a tenth, up to 10M tokens.", flag_values=FLAGS)


def main(arguments: list[str]) -> int:
    sources = parse(FLAGS, arguments)
    if not sources or not FLAGS.out:
        raise UserError("Name the text and a new folder, as in: jaxgpt prepare notes.txt --out=data/notes.")

    from jaxgpt.data.prepare import prepare_sources

    out = local_folder(FLAGS.out)
    prepared = prepare_sources(sources, out, FLAGS.tokenizer, FLAGS.field, FLAGS.val_fraction)
    train, val = len(prepared.train), len(prepared.val)
    document = {"documents": prepared.documents, "tokens": train + val, "train_tokens": train, "val_tokens": val}
    show(FLAGS, document, f"{out}: {prepared.documents:,} documents, {train:,} training and {val:,} validation tokens")
    return 0
