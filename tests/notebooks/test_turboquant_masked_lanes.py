import nbformat

from kernellib.publish.running import execute, find


def test_runs_under_papermill_with_fp8_keys_and_a_second_split(tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    parameters = {"preset_name": "k8v4", "head_size": 64, "length": 188, "device": "cpu", "figures_dir": str(figures)}
    execute(find("02"), parameters, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert "out-of-bounds in tail_kernel" in outputs["audit"][0].data["text/plain"]
    assert "Values: passed" in outputs["check"][0].data["text/plain"]
    assert "Addresses: passed" in outputs["check"][0].data["text/plain"]
    assert "28.8" in outputs["try"][0].data["text/html"], "36 layers of 8 heads and a million 100-byte slots, in GB"
    committed = find("02").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} < {path.name for path in committed.glob("turboquant_*")}


def test_the_hopper_notebook_runs_with_3_bit_fields_and_heads_of_256(tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    parameters = {"preset_name": "3bit_nc", "head_size": 256, "length": 33, "figures_dir": str(figures)}
    execute(find("02d"), parameters, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert "With 3bit_nc and heads of 256, every warp is within" in outputs["check"][0].text
    assert "page 84,733" in outputs["threshold"][0].metadata["image/png"]["alt"], "2**31 / (16 x 8 x 198 bytes)"
    assert "NaN" in outputs["mask-solution"][0].data["text/html"]
    committed = find("02d").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("turboquant_hopper_*")}
