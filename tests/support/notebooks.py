"""Runs notebooks in a real kernel, away from the repository."""

import os
import shutil
import sys
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
NOTEBOOKS = ROOT / "notebooks"


def run_notebook(notebook, folder, *, before="", after="", timeout=300, environment=None):
    """Run a notebook in ``folder``, beside a copy of ``notebooks/data``, and return it.

    ``notebook`` is a file's name under ``notebooks/``, or a list of cells' code. ``before`` and
    ``after`` are run as extra cells, so ``after`` can assert on the notebook's variables.
    """
    if isinstance(notebook, list):
        cells = [nbformat.v4.new_code_cell(code) for code in notebook]
        document = nbformat.v4.new_notebook(cells=cells)
    else:
        document = nbformat.read(NOTEBOOKS / notebook, as_version=4)
        if (NOTEBOOKS / "data").exists():
            shutil.copytree(NOTEBOOKS / "data", Path(folder) / "data", dirs_exist_ok=True)
    document.cells[:0] = [nbformat.v4.new_code_cell(before)] if before else []
    document.cells += [nbformat.v4.new_code_cell(after)] if after else []
    manager = AsyncKernelManager(ip="127.0.0.1")
    # The installed "python3" kernel may belong to another environment.
    manager._kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )
    client = NotebookClient(
        document, km=manager, timeout=timeout, store_widget_state=False, record_timing=False
    )
    variables = os.environ | {"IPYTHONDIR": str(Path(folder) / ".ipython")} | (environment or {})
    return client.execute(cwd=str(folder), env=variables, cleanup_kc=True)


def outputs(notebook):
    """Every output of a notebook that has run."""
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def printed(notebook):
    """What a notebook's cells printed."""
    return "".join(o.text for o in outputs(notebook) if o.get("name") == "stdout")
