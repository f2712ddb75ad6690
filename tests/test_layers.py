"""Imports run one way, and importing the package loads nothing heavy."""

import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pybernstop


def imports_of_each_package():
    root, found = Path(pybernstop.__file__).parent, {}
    for path in root.rglob("*.py"):
        own = path.relative_to(root).with_suffix("").parts[0]
        imported = re.findall(r"(?:from|import) pybernstop\.(\w+)", path.read_text("utf-8"))
        found[own] = found.get(own, set()) | set(imported) - {own}
    return found


def test_no_packages_import_each_other():
    order = [*TopologicalSorter(imports_of_each_package()).static_order()]  # raises on a cycle
    assert order.index("model") < order.index("methods") < order.index("acquisition")


def test_importing_loads_only_numpy():
    script = "import sys, pybernstop; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    heavy = {"scipy", "matplotlib", "pywt", "tifffile", "h5py", "ptufile", "dask", "tqdm", "click"}
    heavy.add("threadpoolctl")
    assert not heavy & set(loaded.stdout.split())
