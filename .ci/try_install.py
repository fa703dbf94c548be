"""Try an installed kernellib from an empty folder. `check-stack` runs this in the environment that it made."""

import importlib
import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import kernellib
import kernellib.ops

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGE = Path(kernellib.__file__).parent
COMMAND = Path(sys.executable).with_name("kernellib")


def run(*arguments: str, status: int) -> str:
    done = subprocess.run([COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status, done.stdout
    return done.stdout


def files(folder: Path) -> set[Path]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if not {"__pycache__", ".ipynb_checkpoints"} & set(path.parts)}


def every_file_is_shipped() -> None:
    assert PACKAGE.is_relative_to(sys.prefix), PACKAGE
    expected = files(CHECKOUT / "kernellib") | {"notebooks" / path for path in files(CHECKOUT / "notebooks")}
    assert files(PACKAGE) == expected, files(PACKAGE) ^ expected


def kernels_run() -> None:
    for family in pkgutil.iter_modules(kernellib.ops.__path__):
        importlib.import_module(f"kernellib.ops.{family.name}")
    example = re.search(r"```python\n(.*?)```", (CHECKOUT / "docs" / "gdn.md").read_text(), re.DOTALL)[1]
    for backend in ("reference", "triton"):
        with kernellib.backend(backend):
            exec(example, {})


def the_auditor_finds_a_bug() -> None:
    shutil.copy(CHECKOUT / "examples" / "gather.py", ".")
    assert "first fails at slots=3,973" in run("audit", "gather.py:gather", "slots=1..100000", status=1)


def report_and_lab_say_what_to_install() -> None:
    for command in ("report", "lab"):
        assert "[notebooks]" in run(command, status=2)


def notebooks_need_nothing_beyond_the_extra() -> None:
    for path in (PACKAGE / "notebooks").glob("*.ipynb"):
        cells = json.loads(path.read_text())["cells"]
        code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        for statement in re.findall(r"^(?:from \S+ )?import (?:\([^)]*\)|.*)", code, re.MULTILINE):
            exec(statement, {})


def a_report_is_published() -> None:
    """The four GDN notebooks use stored data, the interpreter, and the auditor on Triton, CuTe DSL and PTX."""
    run("report", "gdn", status=0)
    assert "4 of 4 passed" in Path("reports/index.html").read_text()


def the_lab_serves_the_notebooks() -> None:
    import urllib3  # It comes with the extra.

    with subprocess.Popen([COMMAND, "lab", "--no-browser"], stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"(http://127\.0\.0\.1:\d+)/lab\?(token=\w+)", line) for line in server.stderr)
            host, token = next(filter(None, addresses)).groups()
            # Jupyter prints its address before it listens.
            answer = urllib3.request(
                "GET", f"{host}/api/contents?{token}", retries=urllib3.Retry(8, backoff_factor=0.2)
            )
            served = {entry["name"] for entry in answer.json()["content"]}
        finally:
            server.terminate()
            server.communicate()
    assert served == {path.name for path in (CHECKOUT / "notebooks").glob("*.ipynb")}, served


STEPS = {
    "core": [every_file_is_shipped, kernels_run, the_auditor_finds_a_bug, report_and_lab_say_what_to_install],
    "notebooks": [notebooks_need_nothing_beyond_the_extra, a_report_is_published, the_lab_serves_the_notebooks],
}

for step in STEPS[sys.argv[1]]:
    step()
    print(f"torch {torch.__version__}: {step.__name__.replace('_', ' ')}", flush=True)
