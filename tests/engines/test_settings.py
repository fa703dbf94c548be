import subprocess
import sys
import tomllib

import pytest

from kernellib import engines
from kernellib.engines._settings import FAMILIES, read_settings


@pytest.mark.parametrize(
    ("value", "families"),
    [
        *((value, FAMILIES) for value in ("all", "ALL", " all\r", '"all"', "1", "True", "on")),
        *((value, ("gdn", "moe")) for value in ("gdn,moe", "GDN, MoE", "moe gdn", "gdn;moe;", "'gdn,moe,gdn'")),
        *((value, ("gdn", "moe")) for value in ('"gdn","moe"', "[gdn, moe]", '["gdn", "moe"]')),
        ("paged-decode", ("paged_decode",)),
        ("all,-paged_decode, -gdn", ("turboquant", "sampling", "moe")),
    ],
)
def test_the_ways_to_name_families(value, families):
    assert read_settings({"KERNELLIB_KERNELS": value}).families == set(families)


@pytest.mark.parametrize("value", ["", " ", "0", "off", "None", "false", '""'])
def test_the_ways_to_switch_off(value):
    assert read_settings({"KERNELLIB_KERNELS": value}) is None


@pytest.mark.parametrize(("value", "verify"), [("1", True), ("True", True), ("0", False), ("", False)])
def test_verify_mode(value, verify):
    assert read_settings({"KERNELLIB_KERNELS": "all", "KERNELLIB_VERIFY": value}).verify is verify


@pytest.mark.parametrize(
    ("kernels", "verify", "message"),
    [
        ("gdn,attention", "", "names 'attention', which is no family; expected all, or some of gdn, turboquant"),
        ("gdn,1", "", "names '1'"),
        ("-all", "", "names '-all'"),
        ("-moe", "", "leaves no family"),
        (",", "", "leaves no family"),
        ("all", "gdn", "KERNELLIB_VERIFY is 'gdn'; expected 1 or 0"),
        ("", "1", "nothing would be compared"),
    ],
)
def test_bad_values(kernels, verify, message):
    with pytest.raises(engines.PluginError, match=message):
        read_settings({"KERNELLIB_KERNELS": kernels, "KERNELLIB_VERIFY": verify})


def test_an_error_gets_past_sglangs_loader(monkeypatch):
    monkeypatch.setenv("KERNELLIB_KERNELS", "turboquant")
    with pytest.raises(SystemExit, match="SGLang has no call for turboquant"):
        engines.register_sglang()


def test_the_entry_points_import_nothing_while_the_switch_is_off(pytestconfig, monkeypatch):
    groups = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]["entry-points"]
    program = """import pkgutil, sys
for name in sys.argv[1:]:
    pkgutil.resolve_name(name)()
print([name for name in ("torch", "triton", "wrapt", "vllm", "sglang") if name in sys.modules])"""
    monkeypatch.delenv("KERNELLIB_KERNELS", raising=False)
    names = [groups[group]["kernellib"] for group in ("vllm.general_plugins", "sglang.srt.plugins")]
    assert subprocess.check_output([sys.executable, "-c", program, *names], text=True) == "[]\n"
