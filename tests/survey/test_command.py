import io
import json
import os
import shutil
from pathlib import Path

import pytest
from rich.console import Console
from typer.testing import CliRunner

from kernellib.cli import app
from kernellib.commands import survey as command
from kernellib.survey import plan, running, table

CASES = Path(__file__).with_name("cases.py")
SURVEY = """
[cases]
three = { call = "cases.py:three_kernels", sizes = { rows = "1..8k" }, note = "a model" }
enough = { call = "cases.py:three_kernels", sizes = { rows = "1..8k" }, accept = "1k" }
regressed = { call = "cases.py:three_kernels", sizes = { rows = "1..8k" }, accept = 1025 }
stepped = { call = "cases.py:three_kernels", sizes = { rows = "100..8k:100" } }
too-large = { call = "cases.py:three_kernels", sizes = { rows = "1..8k" }, memory_gb = 6 }
past-the-card = { call = "cases.py:three_kernels", sizes = { rows = "1..8k" }, memory_gb = 2, accept = 1100 }
safe = { call = "cases.py:safe", sizes = { rows = "1..1G" }, memory_gb = 141 }
square = { call = "cases.py:safe", sizes = { rows = "1..1G", width = 128, power = 2 }, memory_gb = 141 }
"one [size]" = { call = "cases.py:safe", sizes = { rows = 1e3 } }
unknown = { call = "cases.py:unknown_index", sizes = { rows = "1..9" }, accept = 4 }
nothing = { call = "cases.py:launches_nothing", sizes = { rows = "1..9" } }
raises = { call = "cases.py:refuses_small_sizes", sizes = { rows = "1..8k" }, accept = 100 }
misspelt = { call = "cases.py:safe", sizes = { row = 1 } }
"""


def survey(*arguments):
    return CliRunner().invoke(app, ["survey", *map(str, arguments)])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    shutil.copy(CASES, folder)
    (folder / "survey.toml").write_text(SURVEY)
    return folder / "survey.toml"


@pytest.fixture(scope="module")
def result(file):
    done = survey(file, "--json", "--jobs", 2, "--store", file.with_suffix(".json"))
    assert (done.exit_code, done.stdout) == (1, file.with_suffix(".json").read_text())
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def cases(result):
    return {case["name"]: case for case in result["cases"]}


def limits(case):
    return {it["kernel"]: (it["verdict"], it["first_failing"]) for it in case["kernels"]}


def test_each_kernel_gets_its_own_limit(cases):
    assert limits(cases["three"]) == {
        "narrow_wide_rows": ("fault", {"rows": 1025}),
        "narrow_rows": ("fault", {"rows": 2049}),
        "safe_rows": ("clean", None),
    }
    assert cases["three"]["first_failing"] == {"rows": 1025}
    assert limits(cases["stepped"])["narrow_rows"] == ("fault", {"rows": 2100})


def test_a_fault_has_its_memory_and_its_line_and_is_unconfirmed(cases):
    kernel = cases["three"]["kernels"][0]
    assert kernel["gigabytes"] == pytest.approx(1025 * 2**22 / 1e9, rel=1e-3)
    assert "(2 * WIDTH)" in CASES.read_text().splitlines()[kernel["faults"][0]["line"] - 1]
    assert kernel["confirmation"] == {"status": "unconfirmed"}


@pytest.mark.parametrize(
    ("name", "nbytes"), [("safe", lambda rows: rows * 2**22), ("square", lambda rows: rows**2 * 512)]
)
def test_the_search_ends_where_the_card_is_full(cases, name, nbytes):
    search = cases[name]["search"]
    assert 0.99 * 141e9 <= nbytes(search["last"]) <= 141e9
    assert (cases[name]["verdict"], max(search["tried"])) == ("clean", search["last"])


def test_a_fault_beyond_the_memory_is_not_reported(cases):
    assert [verdict for verdict, _ in limits(cases["too-large"]).values()] == ["fault", "clean", "clean"]


def test_only_a_limit_above_the_accepted_size_is_accepted(cases):
    statuses = {name: table.status(cases[name]) for name in ("enough", "regressed", "unknown", "raises")}
    assert statuses == {"enough": "accepted", "regressed": "fault", "unknown": "undecided", "raises": "fault"}


def test_the_accepted_size_is_tried_even_beyond_the_memory(cases):
    assert (table.status(cases["past-the-card"]), cases["past-the-card"]["first_failing"]) == ("fault", {"rows": 1025})


def test_what_was_not_checked_is_not_clean(cases):
    assert "unknown range" in cases["unknown"]["kernels"][0]["gaps"][0]["reason"]
    assert cases["nothing"]["verdict"] == "undecided"
    assert "too few rows" in cases["raises"]["error"]
    assert limits(cases["raises"])["safe_rows"] == ("undecided", None)
    assert (cases["misspelt"]["verdict"], cases["one [size]"]["verdict"]) == ("error", "clean")


def test_the_table(result):
    console = Console(file=io.StringIO(), width=200)
    for part in table.render(result):
        console.print(part)
    rows = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    assert any(row.startswith("three fault rows=1,025 4.3 ") and "cases.py:15" in row for row in rows)
    assert any(row.startswith("fault rows=2,049 8.6 ") and row.endswith(" narrow_rows") for row in rows)
    assert "one [size] clean 4.2 safe_rows" in rows
    assert "regressed: it fails at rows=1,025, and must be clean up to 1,025." in rows
    assert "enough: accepted, as it is clean up to rows=1,024." in rows
    assert rows[-1].startswith("13 cases: 3 clean, 1 accepted, 6 fault, 2 undecided, 1 error. 4 kernels:")


@pytest.mark.parametrize(
    ("names", "options", "status"),
    [
        ("safe enough", [], 0),
        ("safe unknown", [], 3),
        ("safe unknown", ["--allow-undecided"], 0),
        ("unknown misspelt", ["--allow-undecided"], 2),
        ("misspelt regressed", [], 1),
    ],
)
def test_the_exit_status(file, result, cases, monkeypatch, names, options, status):
    monkeypatch.setattr(command, "_run", lambda entries, *_: result | {"cases": [cases[it.name] for it in entries]})
    assert survey(file, *options, *(f"--only={name}" for name in names.split())).exit_code == status


def test_a_name_that_the_terminal_cannot_encode(file, result, cases, monkeypatch):
    monkeypatch.setattr(command, "_run", lambda *_: result | {"cases": [cases["safe"] | {"name": "größe"}]})
    done = CliRunner(charset="ascii").invoke(app, ["survey", str(file)])
    assert (done.exit_code, "gr\\xf6\\xdfe" in done.stdout) == (0, True)


def test_a_case_that_hangs_is_not_accepted_and_stops_no_other(file):
    hanging = file.with_name("hanging.toml")
    hanging.write_text("""[cases]
    hangs = { call = "cases.py:hangs", sizes = { rows = "1..1k" }, accept = 16, timeout = 20 }
    last = { call = "cases.py:safe", sizes = { rows = 8 } }""")
    done = survey(hanging, "--json", "--jobs", 1)
    assert [table.status(case) for case in json.loads(done.stdout)["cases"]] == ["undecided", "clean"]
    assert done.exit_code == 3


def test_no_case_and_no_kernel_hides_another(file):
    shutil.copy(CASES, file.with_name("namesake.py"))
    file.with_name("hiding.toml").write_text("""[cases]
    infers = { call = "cases.py:stops_gradients", sizes = { rows = 8 } }
    trains = { call = "cases.py:trains", sizes = { rows = 2000 } }
    namesakes = { call = "cases.py:namesakes", sizes = { rows = "1..8k" } }""")
    _, trains, namesakes = json.loads(survey(file.with_name("hiding.toml"), "--json", "--jobs", 1).stdout)["cases"]
    assert trains["verdict"] == "fault"
    assert limits(namesakes) == {
        "narrow_rows": ("fault", {"rows": 2049}),
        "narrow_rows (namesake)": ("fault", {"rows": 1025}),
    }


def test_an_interrupt_reaches_a_notebook_and_leaves_no_worker(tmp_path):
    (tmp_path / "waiting.py").write_text(f"""
import os, pathlib, time
mark = pathlib.Path({str(tmp_path / "pid")!r})
def endless():
    mark.write_text(str(os.getpid()))
    time.sleep(300)
def brief():
    while not (mark.exists() and mark.read_text()):
        time.sleep(0.1)
""")
    (tmp_path / "s.toml").write_text('cases.a.call = "waiting.py:endless"\ncases.b.call = "waiting.py:brief"')

    def interrupt(case):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        running.run_survey(plan.read_plan(tmp_path / "s.toml"), 2, interrupt)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
