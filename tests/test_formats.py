"""A run folder and a prepared folder of each format version, as that version wrote them. They are never made again."""

import shutil
from pathlib import Path

import pytest

import jaxgpt
from jaxgpt.config import Mesh, override
from jaxgpt.data import tokens
from jaxgpt.runs import folder
from jaxgpt.runs.metrics import read_metrics, series

STORED = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", range(1, max(folder.FORMAT_VERSION, tokens.FORMAT_VERSION) + 1))
def test_stored_folders_open_and_train_on(version, tmp_path):
    stored = shutil.copytree(STORED / str(version), tmp_path / "stored")
    run, data = stored / "run", stored / "data"
    ((step, val_loss),) = series(read_metrics(run), "val_loss").items()
    assert jaxgpt.load(run, dtype="float32").evaluate("perplexity", data)["loss"] == pytest.approx(val_loss, rel=1e-5)

    changes = {"data.source": str(data), "train.steps": step + 10, "mesh": Mesh(data=1)}
    result = jaxgpt.train(override(folder.read_record(run).config, changes), run)
    assert result.step == step + 10 and val_loss - 0.5 < result.val_loss < val_loss


def test_a_newer_prepared_folder_is_refused(tmp_path):
    data = shutil.copytree(STORED / "1/data", tmp_path / "data")
    (data / tokens.MANIFEST).write_text(f'{{"format_version": {tokens.FORMAT_VERSION + 1}}}')
    with pytest.raises(jaxgpt.UserError, match="newer jaxgpt"):
        tokens.open_prepared(data)
