import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_a_run_and_its_data_in_cloud_storage(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip, to make a network with nothing but loopback")
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [*ISOLATED, sys.executable, "-m", "tests.cloud_storage", tmp_path]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[1], env=environment, timeout=400
    )
    assert done.returncode == 0, done.stderr[-4000:]
