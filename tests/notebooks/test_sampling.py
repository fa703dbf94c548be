import nbformat
import pytest

from kernellib.publish.running import execute, find

# What some cells must say, and the figures that each notebook draws.
NOTEBOOKS = {
    "03": (
        {"cover": "top-p 0.9, the tokens kept range from 159 to 4,1", "audit": "first fails at rows=2"},
        {"kept_sets", "picks", "lanes", "overflow", "misread"},
    ),
    "03b": (
        {"search": "The cut of top-k 500 is found"},
        {"rounds", "blocks_read", "sweep_lanes", "search", "stride_overflow"},
    ),
    "03c": ({"reads": "top-k 500"}, {"ladder", "rewrite_lanes", "rewrite_overflow"}),
    "03d": ({"histogram": "the cut of top-k 500", "proof": "CLEAN"}, {"speed", "cluster_lanes", "cluster_histogram"}),
}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_runs_under_papermill_with_other_filters(tmp_path, name):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    parameters = {"temperature": 1.5, "top_k": 500, "device": "cpu", "figures_dir": str(figures)}
    execute(find(name), parameters, executed)
    outputs = {cell.id: str(cell.get("outputs")) for cell in nbformat.read(executed, as_version=4).cells}
    sayings, drawn = NOTEBOOKS[name]
    for cell, saying in sayings.items():
        assert saying in outputs[cell]
    if name != "03d":
        assert "Values: passed" in outputs["check"]
        assert "Addresses: passed" in outputs["check"]
    assert {path.stem.removeprefix("sampling_") for path in figures.iterdir()} == drawn


def test_the_committed_figures_are_those_that_the_notebooks_draw():
    committed = (find("03").parents[1] / "figures").glob("sampling_*")
    drawn = {figure for _, figures in NOTEBOOKS.values() for figure in figures}
    assert {path.stem.removeprefix("sampling_") for path in committed} == drawn
