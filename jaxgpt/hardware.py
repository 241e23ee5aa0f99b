"""Facts about the machine: cores, memory and peak speed."""

import os
from pathlib import Path
from typing import Any

import psutil

Device = Any  # jax.Device, which type checkers cannot read

_CGROUP_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in a device's kind counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GB200": 2500, "B200": 2250,
    "A100": 312, "L40S": 362, "L40": 181, "L4": 121, "RTX 4090": 165, "RTX 3090": 71,
    "TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5p": 459, "TPU v5": 459,
    "TPU v6 lite": 918, "TPU v6e": 918,
}  # fmt: skip


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_flops(device: Device) -> float | None:
    kind = f" {device.device_kind.replace('-', ' ')} "
    if " Laptop " in kind:  # shares a desktop card's name and not its speed
        return None
    return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if f" {name} " in kind), None)


def memory_bytes(mesh: Any) -> int:
    """The memory that one device of a mesh may fill. CPU devices share the host's, less a fifth."""
    if limit := (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    return int(0.8 * host_memory() / len(mesh.local_devices))


def host_memory() -> int:
    """A container's limit, where that is less than the machine has."""
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])
