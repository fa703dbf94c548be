import nbformat

from kernellib.publish.running import execute, find


def test_both_notebooks_run_for_another_shape(tmp_path):
    """Rows of 7 scales are read byte by byte, and 160 rows end in a quarter of a band."""
    figures, outputs = tmp_path / "figures", {}
    parameters = {"rows": 160, "columns": 7, "device": "cpu", "figures_dir": str(figures)}
    for name in ("06_fp4_scale_layout", "06b_fp4_quantise"):
        execute(find(name), parameters, executed := tmp_path / f"{name}.ipynb")
        outputs |= {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
        check = outputs["check"][0].data["text/plain"]
        assert "Values: passed" in check
        assert "Addresses: passed" in check
    titles = {name: outputs[name][0].metadata["image/png"]["alt"] for name in ("expert", "cut", "lines")}
    assert titles["expert"] == "160 x 7 scales are padded to 256 x 8 and tiled, and all 1,120 come back"
    assert titles["cut"].endswith("throws away 11,264 scales")
    assert "gives the code at all " in titles["lines"]
    assert "[128, 5760, 90]' is invalid for input of size 67829760" in outputs["reshape"][0].text
    assert 'data-explorer="scales"' in outputs["explorer"][0].data["text/html"]
    committed = find("06_fp4_scale_layout").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("fp4_*")}
