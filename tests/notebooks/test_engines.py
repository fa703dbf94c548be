import nbformat

from kernellib import stored
from kernellib.bench.engines import tables
from kernellib.publish.running import execute, find


def test_runs_for_the_other_model(tmp_path):
    executed = tmp_path / "run.ipynb"
    execute(find("09"), {"model": "llama", "batch": 1, "figures_dir": str(tmp_path)}, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert "_tq_decode_stage1" in outputs["kernels"][0].data["text/html"]
    assert (tmp_path / "engines_step.png").exists()


def test_the_readme_shows_the_stored_speed_ups(pytestconfig):
    page, rows = (pytestconfig.rootpath / "README.md").read_text(), tables.timings(stored.load("engines"))
    for model in ("Llama with TurboQuant", "Qwen3-Next"):
        (line,) = (line for line in page.splitlines() if line.startswith(f"| {model},"))
        assert line.strip("| ").split(" | ")[1:] == [row[6] for row in rows if row[:2] == [model, "graphs"]]


def test_the_manual_shows_the_stored_figures(pytestconfig):
    page, result = (pytestconfig.rootpath / "docs/engines.md").read_text(), stored.load("engines")
    rows = [*tables.timings(result), *tables.steps(result), *tables.checks(result), *tables.differences(result)]
    assert [row for row in rows if f"| {' | '.join(row)} |" not in page] == []
