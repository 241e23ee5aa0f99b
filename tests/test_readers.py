"""Files as people save them."""

import csv
import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgpt.data import readers
from jaxgpt.data.prepare import prepare_sources
from jaxgpt.errors import UserError
from tests.helpers import snapshot
from tests.test_data import corpus_of, ids_of

DOCUMENTS = ['First, a\u2028"line"; é.', "Second\n\nof\t三.", "Third <|endoftext|>]"]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(DOCUMENTS)]


def table(texts, delimiter=",", names=("id", "text")):
    rows = [names, *([n, text][-len(names) :] for n, text in enumerate(texts))]
    csv.writer(file := io.StringIO(newline=""), delimiter=delimiter).writerows(rows)
    return file.getvalue()


def test_every_form_gives_the_same_token_files(tmp_path):
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
    texts = {
        "clean.jsonl": lines,
        "as saved [1].JSONL": "\ufeff" + lines.replace("\n", "\r\n\r\n").replace('"text"', '"Text"') + '{"text": null}',
        "lines.json": lines,
        "array.json": json.dumps(RECORDS),
        "pretty (2).JSON": "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
        "commas.csv": table(DOCUMENTS),
        "Excel.CSV": "\ufeff\r\n" + table(DOCUMENTS, ";", ("ID", " TEXT")) + ";\r\n\r\n",
        "one column.csv": table(DOCUMENTS, ";", ("text",)),
        "typed.csv": "sep=,\n" + re.sub(r"(?m)^(id|\d),", r"\1, ", table(DOCUMENTS)),
        "tabs.tsv": table(DOCUMENTS, "\t"),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (tmp_path / "packed.csv.zst").write_bytes(pyarrow.compress(table(DOCUMENTS).encode(), "zstd", asbytes=True))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*RECORDS, {"text": ""}]), tmp_path / "table.parquet")
    (tmp_path / "wide.csv").write_bytes(table(DOCUMENTS).encode("utf-16"))
    (tmp_path / "folder/sub").mkdir(parents=True)
    for name, text in zip(["a.txt", "b.md", "sub/c.txt"], DOCUMENTS, strict=True):
        (tmp_path / "folder" / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "folder/.hidden.txt").write_text("not this")
    (tmp_path / "folder/empty.txt").touch()

    expected = b"".join(i.to_bytes(2, "little") for text in DOCUMENTS for i in [*text.encode(), 256])
    for n, source in enumerate([*tmp_path.iterdir(), tmp_path / "folder/**"]):
        encoding = "utf-16" if source.name == "wide.csv" else "utf-8"
        prepare_sources([str(source)], tmp_path / str(n), "bytes", val_fraction=0, encoding=encoding)
        assert (tmp_path / f"{n}/train.bin").read_bytes() == expected, source


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('ab ,;\t\n"\\[]{}é😀', min_size=1).filter(str.strip), max_size=6), st.integers(1, 40))
def test_any_records_come_back_wherever_the_blocks_end(tmp_path_factory, texts, block):
    folder = tmp_path_factory.mktemp("records")
    (folder / "a.json").write_text(json.dumps([{"n": -1.5e-7, "text": text, "ok": False} for text in texts], indent=1))
    (folder / "a.csv").write_bytes(table(texts, ";").encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK", block)
        for file in folder.iterdir():
            assert [record.text("text") for record in readers.Reader().records(file)] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "Nothing matches"),
        ("a.txt,b.txt", None, "write several as"),
        ("empty.txt", b"", "empty.txt is empty"),
        ("short.txt", b"abc", "too short.*one window needs 5"),
        ("latin.txt", b"fine\nfine\ncaf\xe9", "latin.txt, line 3: this is not UTF-8.*--encoding"),
        ("wide.txt", "plain text".encode("utf-16-le"), "not UTF-8.*--encoding"),
        ("bad.jsonl", b'{"text": "a"}\n\n{"text": \n', "bad.jsonl, line 3: not JSON"),
        ("other.jsonl", b'{"id": 1, "body": "a"}\n', "no field 'text'; it has id, body"),
        ("number.jsonl", b'{"text": 5}\n', "line 1: 'text' holds int"),
        ("half.jsonl", b'{"text": "\\ud83d"}\n', "line 1.*half of"),
        ("bad.json", b'[{"text": "a"},\n{"text":\n oops}]', "bad.json, line 3: not JSON"),
        ("cut.json", b'[{"text": "a"},\n{"text": "b"}', "line 2.*never closed"),
        ("nested.json", b'[["a"]]', "one object"),
        ("torn.parquet", b"PAR1 and no more", "torn.parquet cannot be read"),
        ("torn.txt.gz", gzip.compress(b"some text" * 99)[:-12], "torn.txt.gz cannot be read"),
        ("other.csv", b"id;body\n1;a\n", "no field 'text'; it has id, body"),
        ("twice.csv", b"text,text\na,b\n", "more than one field 'text'"),
        ("commas.csv", b'id,text\n1,"a\nb"\n2,one, two\n', "line 4.*3 cells under 2 names"),
        ("quote.csv", b'id,text\n1,a\n2,"open\n3,b\n', "line 3: not a row"),
        ("long.jsonl", b'{"text": "' + b"a" * 500 + b'"}', "line 1: a record passes the limit of 400"),
        ("long.json", b'[\n{"text": "' + b"a" * 500, "line 2: a record passes the limit of 400"),
        ("chat.jsonl", b'{"messages": [{"from": "human"}]}', "line 1: Give a list of messages"),
        ("asked.jsonl", b'{"messages": [{"role": "user", "content": "Hi"}]}', "no assistant's answer"),
    ],
)
def test_bad_files_are_named_and_leave_nothing(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setenv("JAXGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(readers, "RECORD_LIMIT", 400)
    if content is not None:
        (tmp_path / name).write_bytes(content)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        corpus_of(tmp_path / name)
    assert snapshot(tmp_path) == before


def test_another_encoding_is_read_when_it_is_named(tmp_path):
    (tmp_path / "old.txt").write_bytes("“café”".encode("cp1252"))
    assert ids_of(corpus_of(tmp_path / "old.txt", encoding="cp1252", val_fraction=0).train) == [*"“café”".encode(), 256]
    with pytest.raises(UserError, match="no encoding 'zlib'"):
        corpus_of(tmp_path / "old.txt", encoding="zlib")
