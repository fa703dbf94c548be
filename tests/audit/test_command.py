"""`kernellib audit`: what it prints, and its exit status."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernellib.cli import app

CASES = """
import ctypes, os, subprocess, sys, time
import torch
from helpers import cloned

def tail(n, masked=0):
    print("from Python")
    os.write(1, b"from C")
    cloned(torch.empty(n, device="cuda"), bool(masked))

def picky(n):
    if n > 2:
        raise ValueError("too large")
    tail(n, 1)

def idle():
    pass

def endless():
    tail(5, 1)
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with open("pids.partial", "w") as file:
        print(os.getpid(), child.pid, os.environ["TRITON_CACHE_DIR"], file=file)
    os.rename("pids.partial", "pids")
    time.sleep(600)

def holds_the_gil():
    # Its parent ends at once, and it is in another session, so only a subreaper can find it.
    orphan = subprocess.check_output(["sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!"], text=True)
    with open("pids.partial", "w") as file:
        print(os.getpid(), orphan, os.environ["TRITON_CACHE_DIR"], file=file)
    os.rename("pids.partial", "pids")
    ctypes.PyDLL(None).sleep(600)

def dies():
    os._exit(7)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "cases.py").write_text(CASES)
    (tmp_path / "helpers.py").write_text((Path(__file__).parent / "kernels.py").read_text())
    monkeypatch.chdir(tmp_path)
    return tmp_path


def audit(arguments):
    return CliRunner().invoke(app, ["audit", *arguments.split()])


def test_a_search_as_json_and_html(folder):
    done = audit("cases.py:tail n=128 .. 1 K --json --html report.html")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["first_failing"]) == (1, {"n": 129})
    assert {(it["kind"], it["tensor"]) for it in report["findings"]} == {
        ("out-of-bounds", "x"),
        ("out-of-bounds", "out"),
    }
    assert "n=128 .. 1 K is taken as n=128..1,024" in done.stderr
    assert done.stderr.count("from Python\nfrom C") == 1
    assert "first fails at n=129" in (folder / "report.html").read_text()


def test_a_whole_script(folder):
    source = """
        import argparse, sys, torch
        from helpers import cloned

        if __name__ == "__main__":
            argparse.ArgumentParser().parse_args()
            x = torch.randn(10**5, 10**5).cuda()
            assert torch.allclose(cloned(x), x)
            print("passed on", x.device)
            sys.exit(0)
    """
    (folder / "script.py").write_text(textwrap.dedent(source))
    done = audit("script.py")
    assert done.exit_code == 0
    assert done.stdout.startswith("passed on cuda:0\nCLEAN")


@pytest.mark.parametrize(("option", "status"), [("", 3), ("--allow-undecided", 0)])
def test_no_launch_is_undecided(option, status):
    done = audit(f"cases.py:idle {option}")
    assert done.exit_code == status
    assert "No kernel launch was seen" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py:tail n=1", "no file missing.py"),
        ("cases.py:tale n=1", "It defines: tail, picky, idle, endless, holds_the_gil, dies. Did you mean tail?"),
        ("cases.py:tail m=1", "no size 'm'. It takes: n, masked"),
        ("cases.py:tail", "needs a value for n"),
        ("cases.py n=1", "cases.py:FUNCTION"),
        ("cases.py:tail n=9..1", "reversed"),
        ("cases.py:tail n=1 --html missing/report.html", "--html cannot write"),
        ("cases.py:tail n=128KB", "given n='128KB' as text"),
        ("cases.py:dies", "ended with status 7"),
    ],
)
def test_bad_input(arguments, message):
    done = audit(f"{arguments} --json")
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_case_that_raises_at_some_sizes_shows_its_own_frames_only():
    done = audit("cases.py:picky n=1..9")
    assert done.exit_code == 2
    for part in ("raised at n=3", "ValueError: too large", "7 of the 9 sizes", "64..100000:64"):
        assert part in done.stderr
    assert [line.rpartition(" ")[2] for line in done.stderr.splitlines() if line.startswith("  File")] == ["picky"]


def eventually(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True, check=False).stdout
    return state[:1] in ("", "Z")


def assert_nothing_is_left(folder):
    worker, child, cache = (folder / "pids").read_text().split()
    assert eventually(lambda: is_gone(worker) and is_gone(child) and not Path(cache).exists())


def test_the_time_limit_names_the_line_and_kills_the_children(folder):
    done = audit("cases.py:endless --timeout 15 --json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["launches"][0]["verdict"]) == (3, "clean")
    assert "time limit passed before the audit ended. A larger --timeout" in report["gaps"][0]["reason"]
    assert CASES.splitlines()[report["gaps"][0]["line"] - 1].strip() == "time.sleep(600)"
    assert_nothing_is_left(folder)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_worker_ends_with_its_caller(folder, stop):
    start = "import signal; signal.signal(2, signal.default_int_handler); from kernellib.cli import app; app()"
    with subprocess.Popen(
        [sys.executable, "-c", start, "audit", "cases.py:holds_the_gil"], stdout=subprocess.DEVNULL
    ) as caller:
        started = eventually((folder / "pids").exists)
        os.kill(caller.pid, stop)
    assert started
    assert caller.returncode not in (0, 1, 3)
    assert_nothing_is_left(folder)
