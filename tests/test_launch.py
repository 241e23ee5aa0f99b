"""The launch scripts, with stand-ins for gcloud and Slurm that note how they were called."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[1] / "launch"
ARGUMENTS = ["--config=tiny", "--config.data.source=my books/*.txt", "--workdir=it's $HOME; `id`"]
TPU = {"TPU_NAME": "mine", "TPU_ZONE": "us-east5-b", "TPU_TYPE": "v6e-16", "TPU_SPOT": "1", "TPU_SETTLE": "0"}


def launch(script, *arguments, **environment):
    return subprocess.run([LAUNCH / script, *arguments], capture_output=True, text=True, env=os.environ | environment)


def stand_in(folder, name, body):
    (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_a_dry_run_prints_commands_in_which_arguments_stay_whole():
    words = shlex.split(launch("gpus.sh", "--dry-run", "--gpus=0,1", *ARGUMENTS).stdout)
    assert words[-3:] == ARGUMENTS and "CUDA_VISIBLE_DEVICES=0,1" in words

    submit, *job = launch("slurm.sh", "--dry-run", "2", "8", "--time=60", "--", *ARGUMENTS).stdout.splitlines()
    assert {"sbatch", "--nodes=2", "--ntasks-per-node=8", "--requeue", "--time=60"} <= set(shlex.split(submit))
    assert shlex.split(next(line for line in job if line.startswith("srun")))[2:] == ARGUMENTS

    words = shlex.split(launch("tpu.sh", "--dry-run", "run", *ARGUMENTS, **TPU).stdout)
    assert words[:7] == ["gcloud", "compute", "tpus", "tpu-vm", "ssh", "mine", "--worker=all"]
    assert shlex.split(words[7])[-3:] == ARGUMENTS
    assert "--version=v2-alpha-tpuv6e --spot" in launch("tpu.sh", "--dry-run", "resume", *ARGUMENTS, **TPU).stdout


@pytest.mark.parametrize("script", ["gpus.sh", "slurm.sh", "tpu.sh"])
def test_with_no_arguments_a_script_says_how_it_is_used(script):
    done = launch(script)
    assert done.returncode == 2 and f"launch/{script} [--dry-run]" in done.stderr


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (143, True)])
def test_a_slurm_job_is_requeued_only_after_it_saved_on_a_signal(tmp_path, status, requeued):
    stand_in(tmp_path, "srun", f"exit {status}")
    stand_in(tmp_path, "scontrol", 'echo "$@"')
    path = stand_in(tmp_path, "sbatch", "grep -v -e --help | SLURM_JOB_ID=7 bash")
    done = launch("slurm.sh", "1", "4", "--", *ARGUMENTS, **path)
    assert (done.returncode, done.stdout) == (status, "requeue 7\n" * requeued)


@pytest.mark.parametrize(
    ("after", "verbs", "status"),
    [
        ("PREEMPTED", "list scp ssh list list delete list create list create list scp ssh ssh", 0),
        ("READY", "list scp ssh list", 1),
        ("STOPPED", "list scp ssh list list", 1),
    ],
)
def test_resume_makes_a_lost_tpu_again_and_gives_up_on_a_fault_of_the_run(tmp_path, after, verbs, status):
    (tmp_path / "state").write_text("READY")
    gcloud = f"""cd {tmp_path}; echo "$4" >>verbs
        case $4 in
          list) cat state ;;
          delete) : >state ;;
          create) [ -e no_room ] && echo READY >state || {{ touch no_room; exit 1; }} ;;
          ssh) [ -e failed ] || {{ touch failed; echo {after} >state; exit 255; }} ;;
        esac"""
    done = launch("tpu.sh", "resume", *ARGUMENTS, **TPU, **stand_in(tmp_path, "gcloud", gcloud), TMPDIR=str(tmp_path))
    assert (done.returncode, (tmp_path / "verbs").read_text().split()) == (status, verbs.split())
