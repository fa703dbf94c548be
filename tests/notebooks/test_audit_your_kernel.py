import json

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

from kernellib.publish.running import execute, find

# The edits that the notebook suggests, and the title that the figure must then have.
EDITS = [
    ({}, "The change brings the store to row 149,797 back inside the tensor"),
    (
        {"(0).to(tl.int64)": "(0)", "row * width": "(row * width).to(tl.int64)"},
        "After the change, the store to row 149,797 still wraps",
    ),
    ({", columns < width": ""}, "After the change, the kernel still stores outside the tensor"),
]


def test_the_title_of_the_fixed_figure_follows_the_readers_edit(tmp_path):
    code = {cell.id: cell.source for cell in nbformat.read(find("audit_your_kernel"), as_version=4).cells}
    cells = [code[name] for name in ("parameters", "imports", "kernel", "case", "offsets")]
    for replacements, _ in EDITS:
        edited = code["fix"]
        for old, new in replacements.items():
            edited = edited.replace(old, new)
        cells += [edited, code["fixed-lanes"]]
    nbformat.write(new_notebook(cells=[*map(new_code_cell, cells)]), tmp_path / "edited.ipynb")
    execute(tmp_path / "edited.ipynb", {}, tmp_path / "run.ipynb")
    figures = nbformat.read(tmp_path / "run.ipynb", as_version=4).cells[6::2]
    assert [cell.outputs[-1].metadata["image/png"]["alt"] for cell in figures] == [title for _, title in EDITS]


def shown(folder, parameters):
    """The HTML that each cell shows."""
    execute(find("00_audit"), parameters, folder / "run.ipynb")
    cells = json.loads((folder / "run.ipynb").read_text())["cells"]
    outputs = {cell["id"]: [output.get("data", {}) for output in cell.get("outputs", ())] for cell in cells}
    return {name: "".join("".join(data.get("text/html", "")) for data in every) for name, every in outputs.items()}


def test_as_shipped(tmp_path):
    cells = shown(tmp_path, {"figures_dir": str(tmp_path)})
    assert "first fails at rows=149,798" in cells["search"]
    assert "pointers = x + row * width + columns" in cells["search"]
    assert len(list(tmp_path.glob("audit_*.png"))) == 3


def test_with_another_width_and_the_readers_case(tmp_path):
    case = tmp_path / "mine.py"
    case.write_text("""
import torch, triton, triton.language as tl

@triton.jit
def fill(out):
    tl.store(out + tl.program_id(0) * 64 + tl.arange(0, 64), 0)

def tail(n):
    fill[(triton.cdiv(n, 64),)](torch.empty(n, device="cuda"))
""")
    cells = shown(tmp_path, {"width": 1000, "most_rows": 3_000_000, "case": f"{case}:tail", "sizes": "n=64..1k"})
    assert "first fails at rows=2,147,485" in cells["search"]
    assert "first fails at n=65" in cells["yours"]
