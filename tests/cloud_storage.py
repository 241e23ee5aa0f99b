"""A run in gs://, against a stand-in server. It must have only loopback, since the clients would look further.

test_remote.py starts it in a network namespace of its own.
"""

import os
import socket
import sys
import threading
import time
from http import HTTPStatus
from pathlib import Path

from gcp_storage_emulator import server

ADDRESS = "http://127.0.0.1:9023"


def serve() -> server.Server:
    """Mends three things in the stand-in: it sends no generation, ignores ifGenerationMatch and cannot move."""
    handle, one_at_a_time = server.Router.handle, threading.Lock()
    respond = server.Response.close

    def generation_of(request, storage):
        name = request.query.get("name") or [server.unquote(request.path.partition("/o/")[2])]
        try:
            return str(storage.get_file_obj("bucket", name[0])["generation"])
        except Exception:
            return "0"

    def mended(self, method):
        with one_at_a_time:
            handler = self._request_handler
            request, response = server.Request(handler, method), server.Response(handler)
            handler.generation = generation_of(request, handler.storage)
            wanted, unwanted = (request.query.get(f"ifGeneration{word}") for word in ("Match", "NotMatch"))
            if "/moveTo/" in request.path:
                response.status = HTTPStatus.BAD_REQUEST
            elif wanted and wanted != [handler.generation]:
                response.status = HTTPStatus.PRECONDITION_FAILED
            elif unwanted == [handler.generation] != ["0"]:
                response.status = HTTPStatus.NOT_MODIFIED
            else:
                return handle(self, method)
            _ = request.data
            response.close()

    def with_generation(self):
        self["x-goog-generation"] = self._handler.generation
        respond(self)

    server.Router.handle, server.Response.close = mended, with_generation
    stand_in = server.create_server("127.0.0.1", 9023, in_memory=True, default_bucket="bucket")
    stand_in.start()
    return stand_in


def check(scratch: Path) -> None:
    import pytest

    import jaxgpt
    from jaxgpt import remote
    from jaxgpt.runs.checkpoints import saved_steps
    from jaxgpt.runs.folder import locked
    from tests.helpers import prose, small_run, untimed
    from tests.test_training import stopped_run

    remote.BEAT = 0.3
    (scratch / "a.txt").write_text(prose(200))
    local = jaxgpt.train(small_run(scratch / "a.txt", train__keep=1), scratch / "run").workdir
    remote.any_path("gs://bucket/texts/a.txt").write_text(prose(200))
    config, folder = small_run("gs://bucket/texts/*.txt", train__keep=1), remote.any_path("gs://bucket/run")

    assert stopped_run(config, "gs://bucket/run", 7).step == saved_steps(folder)[-1] == 7
    with locked(folder), pytest.raises(jaxgpt.UserError, match="Another process"):
        jaxgpt.train(config, "gs://bucket/run")
    (folder / ".lock").write_text("a process that was killed")
    assert str(jaxgpt.train(config, "gs://bucket/run").workdir) == "gs://bucket/run"
    assert untimed(folder) == untimed(local) and saved_steps(folder) == saved_steps(local)
    assert {"loss.png", "events"} <= {path.name.partition(".out")[0] for path in folder.iterdir()}
    assert not (folder / ".lock").exists()

    lm, right = jaxgpt.load("gs://bucket/run"), jaxgpt.load(local)
    assert lm.evaluate("perplexity", "gs://bucket/texts") == right.evaluate("perplexity", scratch / "a.txt")

    time.sleep(1.1)  # the stand-in's generations may be no finer than that
    remote.any_path("gs://bucket/texts/a.txt").write_text(prose(200, seed=1))
    (folder / "checkpoints/10/_CHECKPOINT_METADATA").write_text("{}")
    for call, message in [
        (lambda: jaxgpt.train(config, "gs://bucket/run"), "content of data.source has changed"),
        (lambda: jaxgpt.load("gs://bucket/run"), "is damaged"),
        (lambda: jaxgpt.load("gs://bucket/nothing"), "not a run folder"),
        (lambda: jaxgpt.train(config, "gs://no-such-bucket/run"), "cannot be opened"),
        (lambda: lm.evaluate("perplexity", "gs://bucket/text"), "Nothing matches"),
    ]:
        with pytest.raises(jaxgpt.UserError, match=message):
            call()


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.environ |= {"STORAGE_EMULATOR_HOST": ADDRESS, "TENSORSTORE_GCS_HTTP_URL": ADDRESS, "NO_GCE_CHECK": "true"}
    os.environ |= {"GOOGLE_AUTH_TOKEN_FOR_TESTING": "x", "GCSFS_NO_TELEMETRY": "1", "HOME": sys.argv[1]}
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
    running = serve()
    try:
        check(Path(sys.argv[1]))
    finally:
        running.stop()
