import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SUITE = Path(__file__).with_name("gpu_suite.py")
# The hook searches each error for a word, as plugins do that skip a test after a network error.
CONFTEST = """\
import torch
assert torch.cuda.is_available()

def pytest_runtest_makereport(call):
    if call.excinfo and "Too Many Requests" in str(call.excinfo.value):
        raise SystemExit
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(SUITE, folder / "test_gpu.py")
    (folder / "conftest.py").write_text(CONFTEST)
    return folder


def run(folder, *arguments):
    """Works whether or not kernellib's entry point is installed."""
    command = [sys.executable, "-m", "pytest", "-p", "kernellib.pytest_plugin", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "COLUMNS": "200", "TRITON_INTERPRET": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def whole(project):
    return run(project, "--kernel-audit", "-v", "--junitxml=junit.xml")


def test_each_test_gets_the_verdict_on_its_launches(whole):
    assert dict(re.findall(r"^test_gpu.py::\S*test_(\w+) ([A-Z]+(?: [A-Z]+)*)", whole.stdout, re.MULTILINE)) == {
        "good_shape": "PASSED",
        "good_values": "VALUES NOT CHECKED",
        "good_with_a_helper": "VALUES NOT CHECKED",
        "good_but_for_its_values": "VALUES NOT CHECKED",
        "good_by_numpy_and_triton": "VALUES NOT CHECKED",
        "good_to_its_last_line": "VALUES NOT CHECKED",
        "good_by_its_methods": "VALUES NOT CHECKED",
        "unsure_of_a_shape": "UNDECIDED",
        "bad_in_a_call_that_a_value_guards": "FAILED",
        "good_in_raising": "VALUES NOT CHECKED",
        "good_in_many_ways": "VALUES NOT CHECKED",
        "bad_after_a_subtest": "FAILED",
        "bad_mask": "FAILED",
        "bad_though_expected_to_fail": "FAILED",
        "bad_fixture": "FAILED",
        "bad_teardown": "ERROR",
        "bad_python": "FAILED",
        "unsure_of_an_index": "UNDECIDED",
        "bad_after_an_unknown_value": "FAILED",
        "unsure_of_a_helper_that_is_named_like_a_check": "UNDECIDED",
        "unsure_of_a_branch": "UNDECIDED",
        "unsure_inside_a_helper_that_launches": "UNDECIDED",
        "unsure_of_a_fixture": "UNDECIDED",
    }
    assert whole.returncode == 1


def test_each_kernel_has_a_row(whole):
    rows = [" ".join(line.split()) for line in whole.stdout.splitlines()]
    line = SUITE.read_text().splitlines().index("    tl.store(x + tl.arange(0, 128), 1.0)") + 1
    assert any(re.fullmatch(rf"unmasked fault 9 \S+test_gpu.py:{line} out-of-bounds", row) for row in rows)
    assert any(row.startswith("after_the_comparison clean 2") for row in rows)
    assert "4 kernels: 1 clean, 1 fault, 2 undecided." in rows


def test_values_that_were_not_checked_are_no_pass_in_junit(whole, project):
    case = ElementTree.parse(project / "junit.xml").find(".//testcase[@name='test_good_values']")
    assert case.find("skipped").get("message").startswith("values not checked")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["-k", "good_values", "-n", "1"], 0),
        (["-k", "of_a_shape"], 1),
        (["-k", "of_a_shape", "--kernel-audit-allow-undecided"], 0),
    ],
)
def test_the_exit_status(project, options, status):
    done = run(project, "--kernel-audit", *options)
    assert done.returncode == status, done.stdout
    assert f"1 kernel: 1 {'undecided' if 'of_a_shape' in options else 'clean'}." in done.stdout


def test_a_check_can_be_skipped(project):
    done = run(project, "--kernel-audit", "--kernel-audit-skip=out-of-bounds", "-k", "bad_after_an_unknown_value")
    assert done.returncode == 0, done.stdout


def test_an_unknown_card_is_refused(project):
    done = run(project, "--kernel-audit", "--kernel-audit-arch=hopper")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "sm_90" in done.stderr


def test_without_the_option_nothing_is_loaded(tmp_path):
    heavy = {"torch", "triton", "numpy", "kernellib.audit", "kernellib.survey"}
    (tmp_path / "test_plain.py").write_text(f"import sys\ndef test(): assert not {heavy} & set(sys.modules)\n")
    done = run(tmp_path)
    assert (done.returncode, "kernel audit" in done.stdout) == (0, False)


def test_an_old_pluggy_is_refused_only_when_the_audit_is_asked_for(tmp_path):
    (tmp_path / "test_plain.py").write_text("def test_nothing():\n    pass\n")
    (tmp_path / "old_pluggy.py").write_text(
        "import pytest\nnew = pytest.hookimpl\n"
        "pytest.hookimpl = lambda function=None, tryfirst=False: new(function, tryfirst=tryfirst)\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "old_pluggy", "-p", "kernellib.pytest_plugin"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    plain, audited = (
        subprocess.run([*command, *option], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        for option in ([], ["--kernel-audit"])
    )
    assert (plain.returncode, audited.returncode) == (0, pytest.ExitCode.USAGE_ERROR)
    assert "needs pytest 7 and pluggy 1.2" in audited.stderr
