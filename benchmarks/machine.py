"""What the benchmarks share: the hardware's name, and processes that do not disturb each other."""

import concurrent.futures
import multiprocessing
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxgpt.hardware import cores


def use_one_device() -> None:
    """For this process's children: one GPU, or the CPU at its best."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they hold BLAS to an older processor's kernels
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


def apart(function: Callable, *arguments: object) -> Any:
    """Calls `function` in a new process, which gives back the device's memory when it ends."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def accelerator() -> str | None:
    import jax

    return None if jax.default_backend() == "cpu" else jax.devices()[0].device_kind


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{cores()} cores of {name}"
