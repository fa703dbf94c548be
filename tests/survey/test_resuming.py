"""A survey that is killed, and then run again."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernellib.audit.capture.inputs import EVERY_VARIABLE, Inputs
from kernellib.cli import app
from kernellib.survey import plan, running, table
from kernellib.survey.resuming import SavedResults

FILES = {
    "first.py": """
import os, pathlib, torch
from kernellib import audit
from library import fill
try:
    import faster
except ImportError:
    pass

def case(n):
    with open("runs", "a") as file:
        file.write("x")
    width = int(pathlib.Path("width").read_text()) + int(os.environ.get("EXTRA_WIDTH", 0))
    fill[(1,)](torch.empty(n, device="cuda"), width)
    audit.cuda_kernel(pathlib.Path("poke.cu"), "poke")(1, 1, torch.empty(n, device="cuda"))
""",
    "library.py": """
import triton, triton.language as tl

@triton.jit
def fill(out, WIDTH: tl.constexpr):
    tl.store(out + tl.arange(0, WIDTH), 0)
""",
    "poke.cu": '#include "outer.h"\n__global__ void poke(float* out) { out[PLACE] = 0; }\n',
    "outer.h": '#include "inner.h"\n',
    "inner.h": "#define PLACE 0\n",
    "width": "8",
    "second.py": """
import ctypes, os, pathlib

def waits():
    pathlib.Path("pid.partial").write_text(str(os.getpid()))
    os.rename("pid.partial", "pid")
    ctypes.PyDLL(None).sleep(300)
""",
    "s.toml": """[cases]
first = { call = "first.py:case", sizes = { n = 8 } }
second = { call = "second.py:waits" }
third = { call = "second.py:waits" }
""",
}
START = "import signal; signal.signal(2, signal.default_int_handler); from kernellib.cli import app; app()"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.05)
    return False


def killed_in_the_second_case(stop):
    command = [sys.executable, "-c", START, "survey", "s.toml", "--jobs=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as survey:
        started = eventually(lambda: Path("pid").exists() or survey.poll() is not None)
        survey.send_signal(stop)
        output, progress = survey.communicate()
    assert started
    worker = Path("/proc", Path("pid").read_text())
    assert eventually(lambda: not worker.exists())
    Path("pid").unlink()
    return survey.returncode, output, progress


def test_a_killed_survey_leaves_no_worker_and_resumes(folder):
    killed_in_the_second_case(signal.SIGKILL)
    status, output, progress = killed_in_the_second_case(signal.SIGINT)
    assert (status, progress, (folder / "runs").read_text()) == (130, "[1/3] first: clean, resumed\n", "x")
    assert output.splitlines()[-2] == "second and 1 more: not run. Run the survey again to resume it."
    assert output.splitlines()[-1].startswith("3 cases: 1 clean, 2 not run. 2 kernels: 2 clean.")


def test_a_result_depends_on_what_its_case_read(folder):
    def interrupt(case):
        raise KeyboardInterrupt

    (entry,) = entries = plan.read_plan(folder / "s.toml", ["first"])
    with pytest.raises(running.Interrupted):
        running.run_survey(entries, 1, interrupt)
    inputs = json.loads(SavedResults()._file(entry).read_text())["inputs"]
    read = {"first.py", "library.py", "faster.py", "width", "poke.cu", "outer.h", "inner.h"}
    own = {Path(file).name for file in inputs["files"] if Path(file).parent == folder}
    assert own & {*read, *FILES, "runs"} == read
    assert any(file.endswith("triton/runtime/jit.py") for file in inputs["files"])
    assert "EXTRA_WIDTH" in inputs["variables"]
    # Were every variable an input, a survey could not be resumed from another terminal.
    assert not {EVERY_VARIABLE, "PYTEST_CURRENT_TEST"} & set(inputs["variables"])

    (folder / "library.py").write_text(FILES["library.py"].replace("out + ", "out + 1 + "))
    (case,) = running.run_survey(entries)["cases"]
    assert (case["verdict"], case["resumed"]) == ("fault", False)


@pytest.fixture
def entry(folder):
    """A case with a kept result."""
    (entry,) = plan.read_plan(folder / "s.toml", ["first"])
    inputs = Inputs([str(folder / "width"), str(folder / "faster.py")], ["EXTRA_WIDTH"])
    SavedResults().save(entry, {"name": "first", "verdict": "kept"}, inputs, time.time_ns())
    assert SavedResults().load(entry)
    return entry


def rewrite_unnoticeably(file):
    before = file.stat()
    file.write_text("9")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: rewrite_unnoticeably(Path("width")),
        lambda patch: Path("width").unlink(),
        lambda patch: Path("faster.py").touch(),
        lambda patch: patch.setenv("EXTRA_WIDTH", "8"),
        lambda patch: patch.setenv("TRITON_DEBUG", "1"),
    ],
)
def test_a_changed_input_reruns_the_case(entry, monkeypatch, change):
    change(monkeypatch)
    assert SavedResults().load(entry) is None


def test_another_installed_version_reruns_the_case(entry, folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    (metadata := folder / "some.dist-info" / "METADATA").parent.mkdir()
    files = set()
    for version in (1, 1, 2):
        metadata.write_text(f"Name: some\nVersion: {version}\n")
        files.add(SavedResults()._file(entry))
    assert len(files) == 2


def test_other_sizes_or_options_rerun_the_case(entry):
    kept, options = SavedResults(), replace(entry.options, arch="sm_80")
    changes = [{"sizes": {"n": 9}}, {"options": options}, {"memory_gb": 1}, {"accept": 1}, {"note": "new"}]
    assert [kept.load(replace(entry, **change)) for change in changes] == [None] * len(changes)


def test_a_file_that_changed_during_the_run_keeps_nothing(entry, folder):
    kept = SavedResults()
    kept.discard([entry])
    kept.save(entry, {"name": "first"}, Inputs([str(folder / "width")], []), (folder / "width").stat().st_ctime_ns)
    assert kept.load(entry) is None


@pytest.mark.parametrize(("fresh", "verdicts"), [(False, ["kept", "new"]), (True, ["new", "new"])])
def test_only_a_survey_that_did_not_end_is_resumed(entry, monkeypatch, fresh, verdicts):
    monkeypatch.setattr(running, "_run_case", lambda *_: {"verdict": "new"})
    assert [running.run_survey([entry], fresh=fresh)["cases"][0]["verdict"] for _ in verdicts] == verdicts


def test_misspelt_functions_are_refused_before_any_case_runs(folder):
    (folder / "second.py").write_text(FILES["second.py"] + "globals()['made'] = waits\n")
    misspelt = 'made.call = "second.py:made"\na.call = "second.py:wait"\nb.call = "second.py:Made"\n'
    (folder / "s.toml").write_text(FILES["s.toml"] + misspelt)
    done = CliRunner().invoke(app, ["survey", "s.toml"])
    assert (done.exit_code, (folder / "runs").exists()) == (2, False)
    assert [line.rpartition(". ")[2] for line in done.stderr.splitlines()] == [
        "Did you mean waits?",
        "Did you mean made?",
    ]


def test_a_result_of_the_first_release_still_shows():
    result = json.loads(Path(__file__).with_name("first_release.json").read_text())
    assert str(list(table.render(result))[-1]).startswith(f"{len(result['cases'])} cases:")
