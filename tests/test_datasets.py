"""hf://datasets, against a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import urllib.parse

import pytest

from jaxgpt.errors import UserError
from tests.test_data import corpus_of, documents_of
from tests.test_hub import standing_in

NAME, COMMIT = "someone/stories", "b" * 40
FILES = {
    "README.md": "About",
    "dataset_infos.json": "{}",
    "data/train-0.jsonl": '{"text": "first"}',
    "data/train-1.csv": "text\nsecond",
    "data/test-0.jsonl": '{"text": "unseen"}',
}


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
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

    def do_HEAD(self):
        text = self.answer()
        self.send_response(404 if text is None else 200)
        body = (text or "").encode()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        if text is None:
            headers["X-Error-Code"] = "EntryNotFound" if NAME in self.path else "RepoNotFound"
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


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
