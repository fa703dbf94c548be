import nbformat

from kernellib.publish.running import execute, find, shipped


def test_it_comes_first_and_leaves_the_auditors_notebook_its_names():
    assert shipped()[:2] == [find("first"), find("audit")]
    assert find("00") == find("audit")


def test_runs_with_a_width_that_does_not_divide_the_limit(tmp_path):
    execute(find("first"), {"width": 1001}, tmp_path / "run.ipynb")
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(tmp_path / "run.ipynb", as_version=4).cells}
    assert "first fails at rows=2,145,339" in outputs["check"][0].data["text/plain"]
    assert "Values: passed" in outputs["mine"][0].data["text/plain"]
    assert "Addresses: passed" in outputs["mine"][0].data["text/plain"]
