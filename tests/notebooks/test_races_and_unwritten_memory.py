import nbformat
import pytest

from kernellib.publish.running import execute, find


def titles_of_figures(name, parameters, folder):
    """The notebook's own cells assert each first failing size, and that each fix and solution is clean."""
    execute(find(name), {**parameters, "figures_dir": str(folder)}, folder / "run.ipynb")
    cells = nbformat.read(folder / "run.ipynb", as_version=4).cells
    figures = [(cell.id, it) for cell in cells for it in cell.get("outputs", ()) if "image/png" in it.get("data", {})]
    assert len(list(folder.glob("*.png"))) == len(figures)
    return {cell: figure.metadata["image/png"]["alt"] for cell, figure in figures}


@pytest.mark.parametrize("block", [4, 16])
def test_races_and_unwritten_memory(block, tmp_path):
    titles = titles_of_figures("08", {"block": block}, tmp_path)
    assert f"both write {(block - 1) ** 2} elements of out" in titles["spill-picture"]
    assert f"rogram 0 writes {block} elements of out that program 1 reads" in titles["shift"]
    assert f"both write {block} elements of cache" in titles["padding"]
    assert titles["split-picture"] == f"Program 0 reads {block} elements of partials that nothing has written"
    assert titles["tail"] == f"Program 1 reads {block * block // 4} elements of x that nothing has written"


def test_threads_and_shared_memory(tmp_path):
    titles = titles_of_figures("08b", {"threads": 128}, tmp_path)
    assert "nothing orders the two" in titles["reverse-picture"]
    assert titles["reuse"].count("in iteration") == 2
    assert "the copy by thread" in titles["copy-picture"]
    assert titles["barrier-picture"].startswith("96 of 128 threads do not come to the barrier")
    assert titles["overrun-picture"] == "7 of 64 lanes are live outside dynamic shared memory"
    assert titles["vector-picture"].endswith("more than a multiple of 16")
