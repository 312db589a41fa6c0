"""Each notebook runs in a kernel of its own, and its cells give the same output when run again out of order."""

import os
import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(cell):
    return [output.get("text") or output.data for output in cell.outputs]


def pictures(cell):
    return sum("image/png" in output.get("data", {}) for output in cell.outputs)


def tagged(cell, tag):
    return tag in cell.metadata.get("tags", ())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_runs_again_out_of_order(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    cells = code_cells(notebook)
    committed_pictures = list(map(pictures, cells))
    # Pipelines are redefined first. Training and timing, tagged "slow", run only once.
    repeatable = [cell for cell in reversed(cells) if not tagged(cell, "slow")]
    originals = sorted(repeatable, key=lambda cell: not tagged(cell, "pipeline"))
    repeats = [nbformat.v4.new_code_cell(cell.source) for cell in originals]
    notebook.cells += repeats

    shutil.copy(path.with_name("brain.py"), tmp_path)
    # One thread, since other tests run beside this one.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "IPYTHONDIR": str(tmp_path / "ipython")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    client = nbclient.NotebookClient(notebook, timeout=300, coalesce_streams=True)
    client.execute(cwd=tmp_path, env=environment)

    assert [output.text for cell in cells for output in cell.outputs if output.get("name") == "stderr"] == []
    assert list(map(pictures, cells)) == committed_pictures
    assert max(committed_pictures) <= 1
    for original, repeat in zip(originals, repeats):
        assert shown(repeat) == shown(original), original.source


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_its_committed_outputs_are_small_and_clean(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 300_000
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert not re.search(r"(?<![\w<])/\w+/|[A-Z]:\\", output.get("text") or output.data["text/plain"])
