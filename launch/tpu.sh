#!/usr/bin/env bash
# Runs jaxgpt on a Cloud TPU VM or pod, through gcloud.
#   launch/tpu.sh [--dry-run] create | install | run ARGS... | resume ARGS... | delete
# `install` sends this checkout's files to every worker. `resume` installs and runs, and makes the TPU again whenever
# it is gone. Keep the workdir and the data in gs://, since a TPU's own disks go with it.
#   TPU_NAME, TPU_ZONE   needed
#   TPU_TYPE             v5litepod-8 by default; or v4-8, v5p-8, v6e-16 and so on
#   TPU_RUNTIME          by default, the one for that type
#   TPU_SPOT=1           a spot TPU
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=launch/dry_run.sh
source "$here/dry_run.sh"

[[ -n ${TPU_NAME:-} && -n ${TPU_ZONE:-} && ${1:-} =~ ^(create|install|run|resume|delete)$ ]] || usage
type=${TPU_TYPE:-v5litepod-8}
case $type in
  v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
  v5p-*) runtime=v2-alpha-tpuv5 ;;
  v6e-*) runtime=v2-alpha-tpuv6e ;;
  *) runtime=tpu-ubuntu2204-base ;;
esac

tpu() { act gcloud compute tpus tpu-vm "$1" "${@:2}" "--zone=$TPU_ZONE"; }
on_all_workers() { tpu ssh "$TPU_NAME" --worker=all "--command=$1"; }
state() { tpu list "--filter=name~/$TPU_NAME\$" '--format=value(state)'; }

do_create() { tpu create "$TPU_NAME" "--accelerator-type=$type" "--version=${TPU_RUNTIME:-$runtime}" ${TPU_SPOT:+--spot}; }
do_delete() { tpu delete "$TPU_NAME" --quiet; }

do_install() {
  local archive=${TMPDIR:-/tmp}/jaxgpt-$$.tar.gz
  act tar --create --gzip "--file=$archive" "--directory=$here/.." --exclude=__pycache__ \
    jaxgpt experiments launch constraints pyproject.toml README.md LICENSE
  tpu scp "$archive" "$TPU_NAME:jaxgpt.tar.gz" --worker=all || return
  act rm "$archive"
  # The images come with a Python older than 3.11.
  # shellcheck disable=SC2016
  on_all_workers 'mkdir -p jaxgpt && tar -xzf jaxgpt.tar.gz -C jaxgpt && python3 -m pip install --user --quiet uv &&
    python3 -m uv python install 3.12 && PYTHON=$(python3 -m uv python find 3.12) jaxgpt/launch/run.sh --help >/dev/null'
}

do_run() { on_all_workers "cd jaxgpt && $(quoted launch/run.sh "$@")"; }

wait_a_while() { sleep "${TPU_SETTLE:-60}"; }

do_resume() {
  local found
  if $dry_run; then
    state
    echo "# If it is PREEMPTED or TERMINATED:" && do_delete
    echo "# If it was, or is not there:" && do_create
    echo "# Then this, and all of it again if the TPU is lost:" && do_install && do_run "$@"
    return
  fi
  while true; do
    found=$(state)
    case $found in
      PREEMPTED | TERMINATED) do_delete || wait_a_while ;;
      "") do_create || wait_a_while ;; # just after a pre-emption there is often no capacity
      READY)
        do_install && do_run "$@" && return
        wait_a_while # a pre-empted TPU does not say so at once
        [ "$(state)" != READY ] || return 1 # the fault was the run's own
        ;;
      STOPPED) echo "Error: $TPU_NAME is stopped. Start it, or delete it." >&2 && return 1 ;;
      *) echo "$TPU_NAME is $found. Waiting." >&2 && wait_a_while ;;
    esac
  done
}

"do_$1" "${@:2}"
