import ast

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from kernellib.publish.running import execute, find, select, shipped

OTHER_POOL = {"model": "Qwen3.5-27B", "state_dtype": "bfloat16", "padding_heads": 0, "card_gigabytes": 24}


def run(notebook, folder):
    """The outputs of each cell, for a pool other than the default. Every figure that it saves is a committed one."""
    figures = folder / "figures"
    execute(notebook, OTHER_POOL | {"device": "cpu", "figures_dir": str(figures)}, folder / "run.ipynb")
    committed = find("01").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} < {path.name for path in committed.glob("gdn_*")}
    return {cell.id: cell.get("outputs") for cell in nbformat.read(folder / "run.ipynb", as_version=4).cells}


def test_every_cell_of_the_kernels_notebook_runs_again_in_reverse_order(tmp_path):
    notebook = nbformat.read(find("01"), as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.id != "parameters"]
    notebook.cells += [new_code_cell(cell.source, id=f"{cell.id}-again") for cell in reversed(code)]
    nbformat.write(notebook, tmp_path / "twice.ipynb")
    outputs = run(tmp_path / "twice.ipynb", tmp_path)
    for suffix in ("", "-again"):
        assert outputs[f"wrap-stepper{suffix}"][0].text.startswith("Slot 2,730, head 32")
        assert "state_offsets wraps" in outputs[f"wrap-stepper{suffix}"][1].data["text/plain"]
        assert "slot=2,730" in outputs[f"audit{suffix}"][0].data["text/plain"]
        assert "Values: passed" in outputs[f"check{suffix}"][0].data["text/plain"]
        assert "Addresses: passed" in outputs[f"check{suffix}"][0].data["text/plain"]


def test_the_overflow_notebook_follows_its_parameters(tmp_path):
    outputs = run(find("01b"), tmp_path)
    assert "Slot 2,730 is the first" in outputs["pool-layout"][0].text
    assert "Slot 2,730:" in outputs["explorer"][0].data["text/html"]
    assert "slot=2,730" in outputs["cute-audit"][0].data["text/plain"]


def test_the_speed_notebook_follows_its_parameters(tmp_path):
    outputs = run(find("01c"), tmp_path)
    assert "request 682, where it fills 18% of the card" in outputs["buffer"][0].metadata["image/png"]["alt"]


def test_the_deferred_notebook_follows_its_parameters(tmp_path):
    assert "heads=48" in run(find("01d"), tmp_path)["proof"][0].data["text/plain"]


@pytest.mark.parametrize(
    "path",
    [*select("gdn"), *select("moe"), *select("fp4"), find("first"), find("08"), find("08b")],
    ids=lambda path: path.stem,
)
def test_every_assertion_has_a_message(path):
    for cell in nbformat.read(path, as_version=4).cells:
        nodes = ast.walk(ast.parse(cell.source)) if cell.cell_type == "code" else ()
        assert all(node.msg for node in nodes if isinstance(node, ast.Assert)), cell.id


@pytest.mark.parametrize("path", shipped(), ids=lambda path: path.stem)
def test_notebooks_are_stored_without_outputs(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1
