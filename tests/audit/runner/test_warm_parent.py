"""Later audits reuse a warm parent. Nothing stale reaches them, and nothing outlives the caller."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernellib import audit
from kernellib.audit.runner import parent, pool
from kernellib.audit.runner.freshness import LoadedModules

KERNEL = """
import torch, triton, triton.language as tl
import settings

@triton.jit
def fill(out):
    tl.store(out + settings.START + tl.arange(0, 8) + 0, 0)

def case():
    triton.knobs.compilation.listener = lambda cache_hit, **rest: print("cached" if cache_hit else "compiled")
    fill[(1,)](torch.empty(8, device="cuda"))
"""
PATCH = """
from triton.backends.nvidia.compiler import CUDABackend
make_ptx = CUDABackend.make_ptx
CUDABackend.make_ptx = lambda *arguments: make_ptx(*arguments).replace("+ 0 ]", "+ 4 ]")
"""
PROBE = """
import json, os, sys, time, torch

def case(then=""):
    cache = os.environ["TRITON_CACHE_DIR"]
    seen = dict(
        worker=os.getpid(), parent=os.getppid(), folder=os.getcwd(), cache=cache, path=sys.path,
        test=os.environ.get("PYTEST_CURRENT_TEST"), width=os.environ.get("WIDTH"),
        used=hasattr(torch, "was_used") or os.path.exists(f"{cache}/tuned"), compiler="torch._dynamo" in sys.modules,
    )
    torch.was_used = open(f"{cache}/tuned", "w")
    print(json.dumps(seen))
    exec(then)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(PROBE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def probe(folder, capsys):
    def run(**options):
        capsys.readouterr()
        audit.check(f"{folder}/probe.py:case", **options)
        return json.loads(capsys.readouterr().out)

    return run


def is_gone(pid):
    for _ in range(1200):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False)
        if state.stdout[:1] in ("", "Z"):
            return True
        time.sleep(0.05)
    return False


def test_each_audit_has_a_new_worker_in_the_callers_present_state(probe, folder, monkeypatch):
    first = probe(then="import torch._dynamo")
    (folder / "other").mkdir()
    monkeypatch.chdir("other")
    monkeypatch.syspath_prepend(folder / "library")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    second = probe()
    assert (second["parent"], second["used"], second["compiler"]) == (first["parent"], False, True)
    assert (second["folder"], second["path"][1], second["test"]) == (f"{folder}/other", f"{folder}/library", None)
    assert is_gone(first["worker"])
    assert is_gone(second["worker"])
    # Only then is a fork safe.
    assert len(list(Path(f"/proc/{first['parent']}/task").iterdir())) == 1


def test_an_unchanged_kernel_is_cached_and_no_edit_is_missed(folder, capsys):
    # No earlier run of this test has compiled this text.
    unique = uuid.uuid4()

    def run(kernel=KERNEL, start=0, file="kernel.py"):
        (folder / file).write_text(kernel.replace("def fill(out):", f"def fill(out):  # {unique}"))
        (folder / "settings.py").write_text(f"import triton.language as tl\nSTART = tl.constexpr({start})")
        report = audit.check(f"{file}:case")
        return capsys.readouterr().out.strip(), [Path(finding.file).name for finding in report.findings]

    assert run() == ("compiled", [])
    assert run() == ("cached", [])
    # No edit changes a file's size. Triton's own key sees only the first of them.
    assert run(KERNEL.replace("+ 0,", "+ 1,")) == ("compiled", ["kernel.py"])
    assert run(start=1) == ("compiled", ["kernel.py"])
    assert run(start=1, file="copy_of_it.py") == ("compiled", ["copy_of_it.py"])
    assert run() == ("cached", [])
    # A case that changes the compiler neither takes a kernel from the cache nor leaves its own there.
    assert run(KERNEL + PATCH) == ("compiled", ["kernel.py"])
    assert run() == ("cached", [])


def test_a_damaged_kernel_is_compiled_again_and_a_full_cache_drops_the_oldest(folder, capsys):
    def run():
        audit.check("kernel.py:case").assert_clean()
        return capsys.readouterr().out.strip()

    (folder / "kernel.py").write_text(f"{KERNEL}\nimport os\nos.environ['XDG_CACHE_HOME'] = {str(folder)!r}")
    (folder / "settings.py").write_text("import triton.language as tl\nSTART = tl.constexpr(0)")
    assert (run(), run()) == ("compiled", "cached")
    (archive,) = (folder / "kernellib/kernels").iterdir()
    archive.write_bytes(archive.read_bytes()[:-100])
    with (unused := archive.with_name("old.triton.gz")).open("w") as file:
        file.truncate(2**30)
    os.utime(unused, (0, 0))
    assert (run(), run(), unused.exists()) == ("compiled", "cached", False)


def test_the_parent_outlives_a_crash_a_time_limit_and_an_interrupt(probe):
    first = probe()
    with pytest.raises(audit.CaseError, match="killed by SIGSEGV"):
        probe(then="os.kill(os.getpid(), 11)")
    assert audit.check("probe.py:case", then="time.sleep(600)", timeout=0.5).verdict == "undecided"
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        probe(then=f"os.kill({os.getpid()}, 2)\nwhile True: print('left over'); time.sleep(0.001)")
    signal.signal(signal.SIGINT, previous)
    assert probe()["parent"] == first["parent"]


def test_audits_from_two_threads_run_at_once():
    def meet(mine, other):
        then = f"open({mine!r}, 'w')\nwhile not os.path.exists({other!r}): time.sleep(0.01)"
        return audit.check("probe.py:case", then=f"{then}\nraise ValueError({mine!r})")

    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(meet, *names) for names in ("ab", "ba")]
    assert [str(future.exception())[-13:] for future in futures] == ["ValueError: a", "ValueError: b"]


def test_a_changed_variable_gets_a_new_parent_which_expires(probe, monkeypatch):
    first = probe()
    monkeypatch.setenv("WIDTH", "8")
    monkeypatch.setattr(parent, "IDLE_SECONDS", 0.2)
    second = probe()
    assert (second["width"], second["parent"] == first["parent"]) == ("8", False)
    assert is_gone(second["parent"])
    assert not Path(second["cache"]).parent.exists()


def test_a_module_that_takes_the_place_of_a_loaded_one_is_imported(probe, folder, monkeypatch):
    probe()
    (folder / "library").mkdir()
    (folder / "library/torch.py").write_text("raise ImportError('another torch')")
    monkeypatch.syspath_prepend(folder / "library")
    with pytest.raises(audit.CaseError, match="another torch"):
        probe()


@pytest.mark.parametrize("change", ["edit", "remove", "install"])
def test_changed_code_is_noticed(folder, monkeypatch, change):
    file, packages = folder / "a_library.py", folder / "packages"
    file.write_text("WIDTH = 1")
    packages.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("site.getsitepackages", lambda: [str(packages)])
    with monkeypatch.context() as patch:
        library = importlib.import_module("a_library")
        del sys.modules["a_library"]
        patch.setattr(sys, "modules", {"a_library": library})
        loaded, edited_since_the_start = LoadedModules(time.time_ns()), LoadedModules(file.stat().st_ctime_ns)
    assert (loaded.are_current(), edited_since_the_start.are_current()) == (True, False)
    # The clock that stamps files ticks only every few milliseconds.
    time.sleep(0.02)
    {"edit": lambda: file.write_text("WIDTH = 2"), "remove": file.unlink, "install": (packages / "new").mkdir}[change]()
    assert not loaded.are_current()


def test_an_idle_parent_ends_with_a_killed_caller_that_has_forked():
    script = """
import os, sys
from kernellib import audit
audit.check("probe.py:case")
if not os.fork():
    sys.exit()
os.wait()
audit.check("probe.py:case")
if not os.fork():
    sys.stdin.read()
    os._exit(0)
os.kill(os.getpid(), 9)
"""
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        first, second = (json.loads(caller.stdout.readline()) for _ in range(2))
        assert first["parent"] == second["parent"]
        assert is_gone(first["parent"])
        assert not Path(first["cache"]).parent.exists()


def test_ending_the_idle_processes_counts_their_time(probe):
    seen, before = probe(), os.times().children_user
    pool.end_idle_processes()
    assert os.times().children_user > before
    assert not Path(f"/proc/{seen['parent']}").exists()
    assert not Path(seen["cache"]).parent.exists()
