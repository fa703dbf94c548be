import nbformat

from kernellib.publish.running import execute, find


def test_runs_under_papermill(tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    execute(find("field_survey"), {"rerun": "fp4-interleave", "heads": 64, "figures_dir": str(figures)}, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    printed = {name: outputs[name][-1].data["text/plain"] for name in ("rerun", "try")}
    assert "1 case: 1 clean." in printed["rerun"]
    assert "it fails at slot=2,048, and must be clean up to 4,000." in printed["try"]
    assert "embedding.py:36" in outputs["faults"][0].data["text/html"]
    committed = find("field_survey").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("survey_*")}
