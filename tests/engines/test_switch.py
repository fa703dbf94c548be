"""The switch, on a small engine that each test writes for itself."""

import importlib
import os
import subprocess
import sys
import uuid

import pytest
import torch

from kernellib import engines
from kernellib.engines._comparing import Region
from kernellib.engines._settings import read_settings
from kernellib.engines._sites import Site
from kernellib.engines._switch import Engine, switch_on

KERNELS = "def scale(x, factor):\n    x *= factor\n    return 'theirs'\n"
LAYER = """from .kernels import scale
LIMIT = 8
class Layer:
    def fused(self, x):
        return 'fused'
    def forward(self, x, factor=2):
        return scale(x, factor=factor) if factor else self.fused(x)
"""


def scale(x, factor):
    if len(x) > 2:
        raise ValueError(f"x has {len(x)} rows")
    x *= factor + (factor == 3)
    return "ours"


def verify(comparison, x, factor):
    ours, theirs = comparison.run_both((x, factor), {}, [Region(x)])
    comparison.note_values("output", ours.written[0], theirs.written[0])
    return ours.result


def toy_engine(package):
    layer = (f"{package}.layer",)
    sites = (
        Site("gdn", layer, "scale", scale, verify, "x factor", f"{package}.kernels:scale", {layer[0]: "LIMIT"}),
        Site("moe", layer, "Layer.fused", lacking="it is fused"),
    )
    return Engine("Toy", package, "1.0", sites)


class Toy:
    def __init__(self, folder):
        self.folder, self.package = folder, folder.name
        folder.mkdir()
        for name, text in {"__init__": "", "kernels": KERNELS, "layer": LAYER}.items():
            (folder / f"{name}.py").write_text(text)

    def switch_on(self, kernels="all", verify=""):
        switch_on(toy_engine(self.package), read_settings({"KERNELLIB_KERNELS": kernels, "KERNELLIB_VERIFY": verify}))

    def layer(self):
        return importlib.import_module(f"{self.package}.layer").Layer()


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr("kernellib.engines._tally.tally._sites", {})
    made = Toy(tmp_path / f"toy_{uuid.uuid4().hex}")
    monkeypatch.syspath_prepend(tmp_path)
    return made


@pytest.mark.parametrize("imported_before", [False, True])
def test_a_call_is_replaced_counted_and_logged(toy, logged, imported_before):
    if imported_before:
        toy.layer()
    toy.switch_on()
    assert (f"{toy.package}.layer" in sys.modules) == imported_before
    assert [toy.layer().forward(torch.ones(2, 1)) for _ in range(3)] == ["ours"] * 3
    assert engines.report()["gdn:scale"] == {"calls": 3, "declined": {}, "compared": {}}
    assert logged == ["gdn: replacing Toy's scale.", "gdn:scale has run on kernellib's kernel."]


def test_a_family_that_is_not_named_is_left_alone(toy):
    toy.switch_on("moe")
    assert toy.layer().forward(torch.ones(2, 1)) == "theirs"
    assert "gdn:scale" not in engines.report()


@pytest.mark.parametrize("verify", ["0", "1"])
def test_an_unsupported_call_goes_to_the_engine_once_with_one_line(toy, logged, verify):
    toy.switch_on(verify=verify)
    for rows in (3, 4, 500):
        x = torch.ones(rows, 1)
        assert toy.layer().forward(x) == "theirs"
        assert (x == 2).all()
    assert toy.layer().forward(x, 0) == "fused"
    assert [line for line in logged if "leaves" in line] == [
        "gdn:scale leaves calls like this one to Toy's kernel: x has 3 rows.",
        "moe:Layer.fused leaves calls like this one to Toy's kernel: it is fused.",
    ]
    assert engines.report()["gdn:scale"]["declined"] == {"x has 3 rows": 3}


def test_other_errors_are_not_hidden(toy):
    toy.switch_on()
    with pytest.raises(TypeError):
        toy.layer().forward(torch.ones(2, 1), "2")


def test_compiled_code_keeps_the_engines_kernel_and_says_so(toy, logged):
    toy.switch_on()
    x = torch.ones(2, 1)
    assert torch.compile(toy.layer().forward, fullgraph=True, backend="eager")(x) == "theirs"
    assert (x == 2).all()
    assert "torch.compile traces this call" in logged[-1]


def test_verify_mode_finds_a_wrong_result_and_keeps_ours(toy):
    toy.switch_on(verify="1")
    x = torch.ones(2, 1)
    toy.layer().forward(x, 2)
    assert (x == 2).all()
    assert engines.report()["gdn:scale"]["compared"]["output"]["largest"] == 0
    toy.layer().forward(x, 3)
    assert (x == 8).all()
    expected = {"calls": 2, "rows": 4, "padded_rows": 0, "largest": 0.25}
    assert engines.report()["gdn:scale"]["compared"] == {"output": expected}


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("kernels", "x, factor", "x, factor, bias=None", r"takes \(x, factor, bias\), not \(x, factor\)"),
        ("kernels", "def scale", "def rescale", "kernels no longer defines scale"),
        ("layer", "scale(x, factor=factor)", "x * factor", "layer no longer calls scale"),
        ("layer", "LIMIT", "BOUND", "layer no longer has LIMIT"),
        ("layer", "def fused", "def merged", "moe: .*no longer defines Layer.fused"),
        ("layer", "self.fused(x)", "x", "no longer calls Layer.fused"),
        ("kernels", "", None, "there is no module"),
    ],
)
def test_a_changed_call_site_stops_the_engine_before_anything_is_replaced(toy, file, old, new, message):
    path = toy.folder / f"{file}.py"
    path.unlink() if new is None else path.write_text(path.read_text().replace(old, new))
    with pytest.raises(engines.PluginError, match=rf"(?s)written for Toy 1.0.*{message}.*KERNELLIB_KERNELS=all,-"):
        toy.switch_on()
    assert engines.report() == {}


def test_a_name_that_this_platform_lacks(toy):
    (toy.folder / "layer.py").write_text(LAYER.replace("from .kernels", "if False:\n    from .kernels"))
    toy.switch_on()
    with pytest.raises(engines.PluginError, match="has no scale on this platform; add -gdn"):
        toy.layer()


def test_a_worker_logs_its_totals_when_it_ends(toy, pytestconfig):
    program = f"""import multiprocessing, torch
from tests.engines.test_switch import read_settings, switch_on, toy_engine
switch_on(toy_engine("{toy.package}"), read_settings({{"KERNELLIB_KERNELS": "all", "KERNELLIB_VERIFY": "1"}}))
from {toy.package}.layer import Layer
worker = multiprocessing.get_context("fork").Process(target=Layer().forward, args=(torch.ones(2, 1), 3))
worker.start()
worker.join()"""
    path = os.pathsep.join([str(pytestconfig.rootpath), str(toy.folder.parent)])
    command, environment = [sys.executable, "-c", program], os.environ | {"PYTHONPATH": path}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    assert "gdn:scale served 1 calls and declined 0" in printed
    assert "gdn:scale, output: the largest difference in 1 calls is 0.25." in printed
