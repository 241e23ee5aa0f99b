#!/usr/bin/env bash
# Runs jaxgpt on the GPUs of this host, in one process that takes 90% of their memory.
#   launch/gpus.sh [--dry-run] [--gpus=0,1,2,3] ARGS...
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=launch/dry_run.sh
source "$here/dry_run.sh"

# With the platform named, a broken driver is an error, and not a slow run on the CPU.
settings=("JAX_PLATFORMS=cuda,cpu" "XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}")
if [[ ${1:-} == --gpus=* ]]; then settings+=("CUDA_VISIBLE_DEVICES=${1#*=}"); shift; fi
[ $# -gt 0 ] || usage
act exec env "${settings[@]}" "$here/run.sh" "$@"
