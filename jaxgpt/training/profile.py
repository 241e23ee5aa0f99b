"""Traces a few steps, and says where their time goes: by the part of the model, and by the kind of work."""

import collections
import contextlib
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxgpt.console import log

FOLDER = "profile"
# By the scopes that an operation was traced in. The first that matches counts.
_PARTS = {
    "optimizer": r"optimizer",
    "norms": r"_norm\b",
    "attention scores": r"\.attend\b",
    "attention layers": r"/attention\b",
    "feed-forward": r"/mlp\b",
    "head and loss": r"\.losses\b",
    "the rest": "",
}
_PRODUCT = re.compile(r" (dot|convolution|ragged-dot)\(|custom_call_target=\"(__cublas|__cudnn|tpu_custom_call|mosaic)")


@contextlib.contextmanager
def profiled(folder: Path, step: jax.stages.Compiled, steps: int) -> Iterator[None]:
    """The block must take `steps` updates, with the devices idle at its start and its end."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the loop
    with tempfile.TemporaryDirectory() as local:
        with jax.profiler.trace(local, profiler_options=options):
            began = time.perf_counter()
            yield
            seconds = time.perf_counter() - began
        for file in (file for file in Path(local).rglob("*") if file.is_file()):
            (copy := folder / FOLDER / str(file.relative_to(local))).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes())
        times = kernel_times(next(Path(local).rglob("*.xplane.pb")))
    kinds, shares = kernel_kinds(step.as_text() or ""), collections.defaultdict[tuple[str, bool], float](float)
    for name in times.keys() & kinds.keys():
        shares[kinds[name]] += times[name]
    total = sum(shares.values()) or 1
    log(f"A step takes {1000 * seconds / steps:,.1f} ms. Of its kernels' time:\n{'':20}products  other work")
    for part in sorted({part for part, _ in shares}, key=lambda part: -shares[part, True] - shares[part, False]):
        log(f"  {part:<18}{shares[part, True] / total:>8.1%}{shares[part, False] / total:>12.1%}")
    log(f"The trace is in {folder / FOLDER}; XProf or TensorBoard opens it.")


def kernel_times(trace: Path) -> dict[str, float]:
    """Nanoseconds, by the name of an instruction."""
    spans, ends = collections.defaultdict(list), collections.defaultdict(list)
    for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
        for line in plane.lines:
            for event in line.events:
                if name := dict(event.stats).get("hlo_op") or (line.name == "XLA Ops" and event.name):
                    spans[name.lstrip("%").partition(" ")[0]].append((event.start_ns, event.end_ns))
                elif event.name.startswith("end: "):
                    ends[event.name.removeprefix("end: ")].append(event.end_ns)
    # On a CPU a kernel may hand its work to other threads and return. Another event then marks its end.
    return {
        name: sum(ends[name] if len(ends[name]) == len(pairs) else (end for _, end in pairs))
        - sum(start for start, _ in pairs)
        for name, pairs in spans.items()
    }


def kernel_kinds(program: str) -> dict[str, tuple[str, bool]]:
    """For each instruction that is no loop or call: its part, and whether it is a matrix product."""
    bodies = dict(re.findall(r"^%(\S+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    kinds = {}
    for name, text in re.findall(r"^\s+(?:ROOT )?%(\S+) = (.*)$", program, re.MULTILINE):
        if not re.search(r" (while|conditional|call)\(", text):
            text = "".join([*(bodies.get(called, "") for called in re.findall(r"calls=%([\w.-]+)", text)), text])
            scope = ["", *re.findall(r'op_name="([^"]*)"', text)][-1]
            part = next(part for part, pattern in _PARTS.items() if re.search(pattern, scope))
            kinds[name] = part, bool(_PRODUCT.search(text))
    return kinds
