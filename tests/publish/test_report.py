import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from kernellib.publish import running, runs
from kernellib.publish.running import copy_shipped, shipped
from tests.publish.writing import report, write_notebook


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_report_is_one_offline_page_with_the_parameters_applied(tmp_path, monkeypatch):
    # A kernel of the user's own, which would have another Python and other packages than the page names.
    spec = tmp_path / "kernels" / "python3" / "kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": ["false"], "display_name": "Other", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    notebook = write_notebook(tmp_path / "my {size}.ipynb", "print(size * 2, label)")
    result = report(notebook, "-p", "size", "-21", "-p", "label", "<script>a=b", "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"my {size}.html", "index.html"}
    html = (tmp_path / "out" / "my {size}.html").read_text()
    assert "-42 &lt;script&gt;a=b" in html
    assert "<title>Slots &amp; lanes</title>" in html
    assert "<msup><mn>2</mn>" in html
    assert f"torch {runs.version('torch')}" in html
    assert not re.search(r"<script|(src|href)=.?https?:", html)


def test_each_failure_is_shown_at_its_cell_and_the_others_are_published(tmp_path):
    endings = {"raises": "raise KeyError('<slot>')", "dies": "import os; os._exit(3)", "exits": "raise SystemExit"}
    notebooks = [
        write_notebook(tmp_path / f"{name}.ipynb", "print(6 * 7 * 1000)", ending, "print(6 * 7 * 1001)")
        for name, ending in (endings | {"passes": "size"}).items()
    ]
    result = report(*notebooks, "--out", tmp_path)
    assert result.exit_code == 1
    assert f"FAILED  {tmp_path}/raises.html  KeyError: '<slot>'" in result.stdout
    for name, error in [("raises", "KeyError: '<slot>'"), ("dies", "process died"), ("exits", "SystemExit")]:
        page = BeautifulSoup((tmp_path / f"{name}.html").read_text(), "html.parser")
        assert page.select_one("#failure .input").text.strip() == endings[name]
        assert error in page.select_one("#failure .output_error").text
        assert error in page.select_one(".alert").text
        assert [output.text.strip() for output in page.select(".output_stdout")] == ["42000"]
        assert [cell.text.strip() for cell in page.select(".celltag_not-run")] == ["print(6 * 7 * 1001)"]
    assert "every cell passed" in (tmp_path / "passes.html").read_text()
    assert "1 of 4 passed" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize(("gpu", "overlap"), [(None, True), ("A card", False)])
def test_notebooks_run_side_by_side_but_take_turns_on_a_gpu(gpu, overlap, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr(runs, "_gpu", lambda parameters: gpu)
    # Side by side, each waits for the other to arrive.
    meeting = f"""import pathlib, time
folder = pathlib.Path({str(tmp_path)!r})
(folder / f"{{label}}.here").touch()
for _ in range({1200 * overlap}):
    if len([*folder.glob("*.here")]) < 2:
        time.sleep(0.05)"""
    first, second = runs.run_all(
        {write_notebook(tmp_path / f"{name}.ipynb", meeting): {"label": name} for name in "ab"}
    )
    assert (first.failure, second.failure) == (None, None)
    assert (second.notebook.metadata.papermill.start_time < first.notebook.metadata.papermill.end_time) == overlap
    assert first.device.startswith(gpu or "CPU")


# It makes a temporary file and a child, and then holds the GIL, so that no thread of the kernel can end it.
STUCK = """import ctypes, os, subprocess, tempfile
tempfile.mkstemp()
os.symlink(f"/proc/{subprocess.Popen(['sleep', '100']).pid}", f"{label}/child")
os.symlink(f"/proc/{os.getpid()}", f"{label}/kernel")
ctypes.PyDLL(None).sleep(100)"""


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)],
    ids=["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"],
)
def test_a_killed_run_leaves_the_previous_reports_and_no_process_or_file(number, status, tmp_path, tmp_path_factory):
    # The path of a socket has at most 107 bytes, so the temporary folder needs a short name.
    out, temporary = tmp_path / "out", tmp_path_factory.mktemp("t")
    out.mkdir()
    previous = {"index.html": '<meta name="generator" content="kernellib">', "quick.html": "old", "slow.html": "older"}
    for name, text in previous.items():
        (out / name).write_text(text)
    quick, slow = write_notebook(tmp_path / "quick.ipynb"), write_notebook(tmp_path / "slow.ipynb", STUCK)

    def hear_signals():
        # A shell's background jobs inherit an ignored SIGINT, and those of nohup an ignored SIGHUP.
        for each in (signal.SIGINT, signal.SIGHUP):
            signal.signal(each, signal.SIG_DFL)

    with subprocess.Popen(
        [sys.executable, "-m", "kernellib", "report", quick, slow, "--out", out, "-p", "label", tmp_path],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(temporary)},
        preexec_fn=hear_signals,
        process_group=0,
    ) as command:
        assert any(line.startswith("1/2 quick ran") for line in command.stderr)
        wait_until((tmp_path / "kernel").exists)
        assert list(temporary.iterdir())
        os.killpg(command.pid, number)
        assert command.wait(30) == status
    assert {path.name: path.read_text() for path in out.iterdir()} == previous
    wait_until(lambda: not any(Path(tmp_path, process, "cwd").exists() for process in ("kernel", "child")))
    wait_until(lambda: not list(temporary.iterdir()))


def test_a_page_has_none_of_the_authors_paths(tmp_path, monkeypatch):
    helpers = tmp_path / "private" / "helpers"
    helpers.mkdir(parents=True)
    (helpers / "mine.py").write_text("import warnings, jinja2\ndef go():\n warnings.warn('hm')\n jinja2.Template('{{')")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    cell = "import os, sys, warnings\nsys.path.append(label)\nprint(os.getcwd(), sys.executable)\nwarnings.warn('cell')"
    write_notebook(Path("paths.ipynb"), cell, "import mine; mine.go()")
    assert report("paths.ipynb", "-p", "label", helpers, "--out", "out").exit_code == 1
    texts = {page.stem: BeautifulSoup(page.read_text(), "html.parser").text for page in Path("out").iterdir()}
    assert "mine.py:3: UserWarning" in texts["paths"]
    assert "File jinja2/environment.py" in texts["paths"]
    for page in Path("out").iterdir():
        for private in (tmp_path.name, sys.prefix, sys.base_prefix + "/", tempfile.gettempdir() + "/"):
            assert private not in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "'nothing' matches no notebook; choose from"),
        (["gdn", "-p", "modle", "x"], "no notebook here has a parameter 'modle'"),
        ([""], "'' matches no notebook"),
        (["gdn", "-p", "model"], "-p needs a name and a value"),
        ([__file__.replace(".py", ".ipynb")], "matches no notebook"),
    ],
)
def test_wrong_usage_writes_nothing(arguments, message, tmp_path):
    result = report("--out", tmp_path / "out", *arguments)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.output


def test_a_file_that_is_no_notebook(tmp_path):
    (tmp_path / "broken.ipynb").write_text("{")
    result = report(tmp_path / "broken.ipynb", "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert "is not a valid notebook" in result.output


def test_no_page_is_lost_to_the_index(tmp_path):
    result = report(write_notebook(tmp_path / "index.ipynb"), "--out", tmp_path)
    assert (result.exit_code, "rename the notebook" in result.output) == (2, True)
    (tmp_path / "index.html").write_text("my home page")
    result = report("gdn", "--out", tmp_path)
    assert (result.exit_code, "is not kernellib's" in result.output) == (2, True)
    assert (tmp_path / "index.html").read_text() == "my home page"


def test_lab_copies_notebooks_only_into_a_folder_without_any(tmp_path):
    copy_shipped(tmp_path / "new")
    copies = sorted((tmp_path / "new").iterdir())
    assert [path.name for path in copies] == [path.name for path in shipped()]
    copies[0].write_text("my edits")
    copy_shipped(tmp_path / "new")
    assert copies[0].read_text() == "my edits"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("gdn", "01_gdn_decode 01b_gdn_speed"),
        ("GDN", "01_gdn_decode 01b_gdn_speed"),
        ("gdn_speed", "01b_gdn_speed"),
        ("01", "01_gdn_decode"),
        ("1", "01_gdn_decode"),
        ("01b", "01b_gdn_speed"),
        ("01_gdn_decode.ipynb", "01_gdn_decode"),
        ("0", "000_a_first_kernel 00_audit"),
        ("00", "00_audit"),
        ("000", "000_a_first_kernel"),
        ("4", "04a_paged 04b_paged_speed"),
        ("04a_paged", "04a_paged"),
        ("fp4", "06_fp4"),
        ("10", "10_survey"),
    ],
)
def test_what_a_name_means(name, meant, tmp_path, monkeypatch):
    stems = ["10_survey", "06_fp4", "04b_paged_speed", "04a_paged", "01b_gdn_speed", "01_gdn_decode"]
    for stem in [*stems, "00_audit", "000_a_first_kernel"]:
        (tmp_path / f"{stem}.ipynb").touch()
    monkeypatch.setattr(running, "NOTEBOOKS", tmp_path)
    assert [path.stem for path in running.select(name)] == meant.split()
