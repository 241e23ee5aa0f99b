import os
import tempfile
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 12)
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Tests, and the processes that they start, leave the user's own cache alone."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXGPT_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    from tests.helpers import prose

    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(2000))
    return path


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("JAXGPT_TEST_DATA"):
        pytest.skip("JAXGPT_TEST_DATA does not name the folder of real text")
    return Path(os.environ["JAXGPT_TEST_DATA"])


@pytest.fixture(scope="session")
def gpt2():
    from jaxgpt.errors import UserError
    from jaxgpt.tokenizer import make_tokenizer

    try:
        return make_tokenizer("gpt2")
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
