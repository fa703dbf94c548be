import nbformat

from kernellib.publish.running import execute, find


def test_both_notebooks_run_for_another_model(tmp_path):
    """DeepSeek-V2 has softmax, no bias, and groups that are no power of two."""
    figures, outputs = tmp_path / "figures", {}
    parameters = {"model": "DeepSeek-V2", "tokens": 256, "device": "cpu", "figures_dir": str(figures)}
    for name in ("05_moe_routing", "05b_moe_speed"):
        execute(find(name), parameters, executed := tmp_path / f"{name}.ipynb")
        outputs |= {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert outputs["turns"][0].metadata["image/png"]["alt"].endswith("places 13, 5 and 4")
    assert outputs["lanes"][0].metadata["image/png"]["alt"].startswith("Of 64 lanes, 60 read a logit and 4 ")
    report = outputs["search"][0].data["text/plain"]
    assert "It is clean at 13,421,773." in report
    assert "overflow in route, " in report
    assert "moe_router.cu:6" in report
    assert "Values: failed" in outputs["solution-fallback"][0].data["text/plain"]
    check = outputs["check"][0].data["text/plain"]
    assert "Values: passed" in check
    assert "Addresses: passed" in check
    committed = find("05_moe_routing").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("moe_*")}
