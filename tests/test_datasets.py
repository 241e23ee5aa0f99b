"""hf://datasets, against a stand-in for the hub on loopback."""

import json
import urllib.parse

import pytest

from jaxgpt.errors import UserError
from tests.test_data import corpus_of, documents_of
from tests.test_hub import COMMIT, StandIn, standing_in

NAME = "someone/stories"
FILES = {
    "README.md": "About",
    "dataset_infos.json": "{}",
    "data/train-0.jsonl": '{"text": "first"}',
    "data/train-1.csv": "text\nsecond",
    "data/test-0.jsonl": '{"text": "unseen"}',
}


class Hub(StandIn):
    def text(self):
        url = urllib.parse.urlparse(self.path)
        path = urllib.parse.unquote(url.path)
        if path == f"/api/datasets/{NAME}":
            return json.dumps({"id": NAME, "sha": COMMIT})
        if path.startswith(tree := f"/api/datasets/{NAME}/tree/main"):
            folder, deep = path.removeprefix(tree).strip("/"), "recursive=true" in url.query.lower()
            entries = [{"type": "file", "path": name, "size": len(text), "oid": "c"} for name, text in FILES.items()]
            entries.append({"type": "directory", "path": "data", "oid": "c"})
            inside = [e for e in entries if e["path"].rpartition("/")[0] == folder or (deep and not folder)]
            return json.dumps(inside) if inside else None
        return FILES.get(path.removeprefix(f"/datasets/{NAME}/resolve/main/"))

    def answer(self):
        if (text := self.text()) is None:
            return 404, "EntryNotFound" if NAME in self.path else "RepoNotFound", b""
        return 200, "", text.encode()


@pytest.fixture
def go_offline(tmp_path, monkeypatch):
    yield from standing_in(Hub, tmp_path, monkeypatch)


def documents(path):
    return documents_of(corpus_of(f"hf://datasets/{path}", val_fraction=0).train)


def test_a_data_set_gives_its_training_split_and_any_file_that_is_named(go_offline):
    assert documents(NAME) == documents(f"{NAME}/data/") == ["first", "second"]
    assert documents(f"{NAME}/data/test-0.jsonl") == ["unseen"]
    assert documents(f"{NAME}/data/*.jsonl") == ["unseen", "first"]
    for path, message in [("someone/typo", "cannot be downloaded"), (f"{NAME}/typo", "Nothing"), ("stories", "OWNER")]:
        with pytest.raises(UserError, match=message):
            documents(path)
    go_offline()
    assert documents(NAME) == ["first", "second"]
