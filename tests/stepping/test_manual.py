"""The examples of docs/stepper.md, run as cells of a notebook."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "stepper.md"
SESSION = """
import json, sys
from IPython import InteractiveShell
shell = InteractiveShell.instance()
for cell in json.load(sys.stdin):
    shell.run_cell(cell, store_history=True).raise_error()
"""


def test_the_examples_run_and_lines_count_as_the_cell_shows_them(tmp_path):
    first, *others = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    cells = [f"\n\n{first}", *others, "print(recording.accesses[0].source)"]
    done = subprocess.run(
        [sys.executable, "-c", SESSION],
        input=json.dumps(cells),
        env=os.environ | {"IPYTHONDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    line = next(number for number, text in enumerate(cells[0].split("\n"), 1) if "tl.load" in text)
    assert f"SourceLine(file='<cell In[1]>', line={line})" in done.stdout
    assert "128 of the load's 128 lanes wrap" in done.stdout
