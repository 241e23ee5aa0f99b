"""The built-in corpus: the source and help texts of the running Python's standard library."""

import sys
import sysconfig
from pathlib import Path

# Tests and generated tables are poor text, and some are not UTF-8 on purpose.
_LEFT_OUT = {"test", "tests", "idle_test", "encodings", "lib2to3", "ensurepip", "this.py"}


def builtin_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    names = sorted(sys.stdlib_module_names)  # and so nothing that was installed beside them
    files = [file for name in names for file in [root / f"{name}.py", *sorted((root / name).rglob("*.py"))]]
    files = [file for file in files if file.is_file() and file.stat().st_size]
    return [file for file in files if _LEFT_OUT.isdisjoint(file.relative_to(root).parts)]
