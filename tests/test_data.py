import contextlib
import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgpt.caches import cache_folder
from jaxgpt.config import Data
from jaxgpt.data import corpus as corpus_module
from jaxgpt.data import split
from jaxgpt.data.batches import training_batches, validation_batches
from jaxgpt.data.corpus import open_corpus
from jaxgpt.data.prepare import prepare, prepare_sources
from jaxgpt.data.tokens import TokenStream, open_prepared
from jaxgpt.errors import UserError
from jaxgpt.tokenizer import Bytes, OwnTokenizer
from tests.helpers import prose, snapshot

DOCUMENTS = ["First, a\u2028line é.", "Second\nof 三.", "Third <|endoftext|>."]


def corpus_of(source, length=4, **fields):
    with contextlib.ExitStack() as drafts:
        return open_corpus(Data(source=source and str(source), **{"tokenizer": "bytes"} | fields), length, drafts)


def ids_of(stream):
    return stream.read(0, len(stream)).tolist()


def documents_of(stream):
    return "".join(chr(i) if i < 256 else "\0" for i in ids_of(stream)).split("\0")[:-1]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), encoding="utf-8")
    return path


def numbered(*sizes):
    return TokenStream(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), sum(sizes), "")


def test_every_form_gives_the_same_tokens(tmp_path):
    clean = write_jsonl(tmp_path / "clean.jsonl", DOCUMENTS).read_bytes()
    (tmp_path / "as saved [1].JSONL").write_bytes(
        b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n").replace(b'"text"', b'"Text"') + b'{"text": null}'
    )
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(clean))
    table = pyarrow.table({"id": range(4), "text": [*DOCUMENTS, ""]})
    pyarrow.parquet.write_table(table, tmp_path / "table.parquet")
    (tmp_path / "folder/sub").mkdir(parents=True)
    for name, text in zip(["a.txt", "b.md", "sub/c.txt"], DOCUMENTS, strict=True):
        (tmp_path / "folder" / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "folder/.hidden.txt").write_text("not this")
    (tmp_path / "folder/empty.txt").touch()

    expected = [i for text in DOCUMENTS for i in [*text.encode(), 256]]
    for name in ["clean.jsonl", "as saved [1].JSONL", "packed.jsonl.gz", "table.parquet", "folder", "folder/**"]:
        assert ids_of(corpus_of(tmp_path / name, val_fraction=0).train) == expected, name


@pytest.mark.parametrize("run", ["run", "."])
@pytest.mark.parametrize("pattern", ["", "**", "**/*.*"])
def test_runs_and_exports_inside_the_source_are_not_read(tmp_path, run, pattern):
    names = [f"{run}/{name}" for name in ("metrics.jsonl", "tokenizer.jaxgpt.json", "checkpoints/1/commit_success.txt")]
    for name in ("README.md", *names, "out/README.md", "out/model.safetensors"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert documents_of(corpus_of(tmp_path / pattern, val_fraction=0).train) == ["README.md"]


def test_the_locale_plays_no_part(tmp_path):
    source = write_jsonl(tmp_path / "one.jsonl", ["a\u2028é"])
    command = [sys.executable, "-m", "jaxgpt.main", "prepare", source, f"--out={tmp_path / 'out'}", "--tokenizer=bytes"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([*command, "--val_fraction=0", "--json"], env=ascii_only, capture_output=True, check=True)
    assert json.loads(done.stdout) == {"documents": 1, "tokens": 7, "train_tokens": 7, "val_tokens": 0}
    assert ids_of(open_prepared(tmp_path / "out").train) == [*"a\u2028é".encode(), 256]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "Nothing matches"),
        ("empty.txt", b"", "empty.txt is empty"),
        ("short.txt", b"abc", "too short.*one window needs 5"),
        ("latin.txt", b"fine\nfine\ncaf\xe9", "latin.txt, line 3: this is not UTF-8"),
        ("wide.txt", "plain text".encode("utf-16-le"), "not UTF-8"),
        ("bad.jsonl", b'{"text": "a"}\n\n{"text": \n', "bad.jsonl, line 3: not JSON"),
        ("other.jsonl", b'{"id": 1, "body": "a"}\n', "no field 'text'; it has id, body"),
        ("number.jsonl", b'{"text": 5}\n', "line 1: 'text' holds int"),
        ("half.jsonl", b'{"text": "\\ud83d"}\n', "line 1.*half of"),
        ("array.json", b'[{"text": "a"}]', "one object"),
        ("torn.parquet", b"PAR1 and no more", "torn.parquet cannot be read"),
        ("torn.txt.gz", gzip.compress(b"some text" * 99)[:-12], "torn.txt.gz cannot be read"),
        ("table.csv", b"text\na\n", "JSON Lines or Parquet"),
    ],
)
def test_bad_files_are_named_and_leave_nothing(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setenv("JAXGPT_CACHE", str(tmp_path / "cache"))
    if content is not None:
        (tmp_path / name).write_bytes(content)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        corpus_of(tmp_path / name)
    assert snapshot(tmp_path) == before


def test_the_split_is_by_content_and_stays_when_files_are_added(tmp_path):
    texts = [f"document {n}" for n in range(1000)]
    write_jsonl(tmp_path / "b.jsonl", texts + texts[:300])
    first = corpus_of(tmp_path)
    train, val = set(documents_of(first.train)), set(documents_of(first.val))
    assert train | val == set(texts)
    assert not train & val
    assert 70 < len(val) < 130

    write_jsonl(tmp_path / "a.jsonl", [f"another {n}" for n in range(500)])
    second = corpus_of(tmp_path)
    assert train <= set(documents_of(second.train))
    assert val <= set(documents_of(second.val))


@pytest.mark.parametrize("sentences", [20, 30_000])
def test_one_text_gives_its_last_tenth(tmp_path, sentences):
    (tmp_path / "one.txt").write_text(text := prose(sentences))
    corpus = corpus_of(tmp_path / "one.txt")
    assert ids_of(corpus.train) + ids_of(corpus.val) == [*text.encode(), 256]
    assert len(corpus.val) == round((len(text) + 1) / 10)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(100, 10**8), st.integers(1, 3)), min_size=1, max_size=30), st.integers(0, 99))
def test_any_corpus_gets_both_sides_and_copies_fall_together(sizes_and_copies, seed):
    sizes, copies = np.array(sizes_and_copies).T
    tokens, ranks = np.repeat(sizes, copies), np.repeat(np.random.default_rng(seed).random(len(sizes)), copies)
    held = split.held_out(tokens, tokens, ranks, None)
    assert all(held >= 0) and all(held <= tokens)
    assert min(tokens.sum() / 10, split.DEFAULT_LIMIT) / 3.1 < held.sum() <= split.DEFAULT_LIMIT + 3
    assert held.sum() <= 0.2 * tokens.sum()
    assert all(len(set(held[ranks == rank])) == 1 for rank in ranks)
    assert not split.held_out(tokens, tokens, ranks, 0.0).any()


def test_a_val_source_is_used_as_given(tmp_path):
    (tmp_path / "train.txt").write_text("abcabcabc")
    (tmp_path / "val.txt").write_text("xyz")
    corpus = corpus_of(tmp_path / "train.txt", val_source=str(tmp_path / "val.txt"), tokenizer="chars")
    assert [corpus.tokenizer.decode(ids_of(side)) for side in (corpus.train, corpus.val)] == ["abcabcabc", "xyz"]


def test_text_is_tokenised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGPT_CACHE", str(tmp_path / "cache"))
    calls = []
    monkeypatch.setattr(corpus_module, "prepare", lambda *args: (calls.append(1), prepare(*args)))
    path = tmp_path / "text.txt"
    path.write_text("a" * 100)
    assert corpus_of(path).digests == corpus_of(path).digests
    assert len(calls) == 1

    next(cache_folder("tokens").glob("*/train.bin")).write_bytes(b"cut")
    assert ids_of(corpus_of(path).train) == [97] * 91

    stat = path.stat()
    path.write_text("b" * 100)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert ids_of(corpus_of(path).train) == [98] * 91


def test_ids_past_16_bits_are_kept(tmp_path):
    class Wide(Bytes):
        def __init__(self):
            OwnTokenizer.__init__(self, "wide", [b"x"] * 100_258)

        def encode_piece(self, text, continues):
            return np.array([0, 65535, 65536, 100257], np.uint32)

    (tmp_path / "any.txt").write_text("x")
    prepare([tmp_path / "any.txt"], tmp_path, Wide(), "text", 0.0)
    assert ids_of(open_prepared(tmp_path).train) == [0, 65535, 65536, 100257, 100258]


def test_a_prepared_folder_is_used_only_if_it_is_whole_and_matches(tmp_path, text_file):
    out = tmp_path / "out"
    prepare_sources([str(text_file)], out, "bytes", "text", None)
    assert corpus_of(out).digests == corpus_of(text_file).digests
    with pytest.raises(UserError, match="exists already"):
        prepare_sources([str(text_file)], out, "bytes", "text", None)
    with pytest.raises(UserError, match=r"tokenizer bytes, and data\.tokenizer is chars"):
        corpus_of(out, tokenizer="chars")
    with pytest.raises(UserError, match="was split when it was prepared"):
        corpus_of(out, val_fraction=0.5)

    ids = (out / "train.bin").read_bytes()
    (out / "train.bin").write_bytes((257).to_bytes(2, "little") + ids[2:])
    with pytest.raises(UserError, match="holds id 257"):
        ids_of(corpus_of(out).train)
    for damage in (lambda: (out / "train.bin").write_bytes(ids[:-2]), (out / "tokens.json").unlink):
        damage()
        with pytest.raises(UserError, match="not a whole prepared folder"):
            corpus_of(out)


def test_the_built_in_corpus_is_about_ten_megabytes():
    corpus = corpus_of(None)
    assert 5e6 < len(corpus.train) < 20e6
    assert 0.03 < len(corpus.val) / len(corpus.train) < 0.3


def test_known_token_counts(gpt2, real_data):
    assert len(corpus_of(real_data / "shakespeare.txt", tokenizer="gpt2", val_fraction=0).train) == 338_025 + 1
    assert len(corpus_of(real_data / "books/val.parquet", tokenizer="gpt2", val_fraction=0).train) == 429_854


def test_targets_are_the_next_tokens():
    batch = training_batches(TokenStream([np.array([1, 2, 3, 4])], 5, ""), 1, 3, seed=0, steps=1)[0]
    assert (batch.tokens_BT.tolist(), batch.targets_BT.tolist()) == ([[1, 2, 3]], [[2, 3, 4]])


@pytest.mark.parametrize(("length", "windows"), [(10, 100), (7, 143)])
def test_every_target_comes_once_an_epoch(length, windows):
    batches = training_batches(numbered(333, 5, 663), 3, length, seed=0, steps=windows)
    tokens, targets = (np.concatenate(part).reshape(3, -1) for part in zip(*batches, strict=True))
    assert np.array_equal(tokens[targets >= 0] + 1, targets[targets >= 0])
    for epoch in targets:
        assert sorted(epoch[epoch >= 0]) == list(range(1, 1001))


def test_the_order_is_mixed_and_follows_from_the_seed():
    def order(seed, rows=1000):
        batches = training_batches(numbered(1001), rows, 1, seed, steps=2000 // rows)
        return np.concatenate([batch.tokens_BT for batch in batches]).reshape(2, 1000)

    assert 0.35 < np.mean(order(0)[0, :200] < 500) < 0.65
    assert np.array_equal(order(0), order(0, rows=8))
    assert len({tuple(epoch) for seed in (0, 1) for epoch in order(seed)}) == 4


@pytest.mark.parametrize("most", [1, 10, 95, 994, 995, 10**9])
def test_validation_scores_the_same_tokens_at_any_batch_size(most):
    def scored(rows):
        targets = np.concatenate([batch.targets_BT for batch in validation_batches(numbered(996), rows, 10, most)])
        return targets[targets >= 0].tolist()

    assert scored(1) == scored(3) == scored(8)
    assert len(set(scored(3))) == len(scored(3)) == min(most, 995)
