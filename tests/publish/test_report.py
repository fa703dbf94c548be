import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from typer.testing import CliRunner

from kernellib.cli import app
from kernellib.publish.running import copy_shipped, shipped


def write_notebook(path, code):
    cells = [
        new_markdown_cell("# Slots & lanes\n\nThe limit is $2^{31}$."),
        new_code_cell("size = 1\nlabel = ''", metadata={"tags": ["parameters"]}),
        new_code_cell(code),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return str(path)


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def test_a_report_is_one_offline_page_with_the_parameters_applied(tmp_path):
    notebook = write_notebook(tmp_path / "mine.ipynb", "print(size * 2, label)")
    result = report(notebook, "-p", "size", "-21", "-p", "label", "<script>a=b", "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    (page,) = (tmp_path / "out").iterdir()
    html = page.read_text()
    assert "-42 &lt;script&gt;a=b" in html
    assert "<title>Slots &amp; lanes</title>" in html
    assert "<msup><mn>2</mn>" in html
    assert not re.search(r"<script|(src|href)=.?https?:", html)


def test_a_failed_run_keeps_its_output_and_the_others_still_run(tmp_path):
    failing = write_notebook(tmp_path / "failing.ipynb", "print(6 * 7 * 1000)\nraise KeyError('slot')")
    result = report(failing, write_notebook(tmp_path / "passing.ipynb", "size"), "--out", tmp_path)
    assert result.exit_code == 1
    assert "KeyError: 'slot'" in result.output
    html = (tmp_path / "failing.html").read_text()
    assert "42000" in html
    assert 'class="failed"' in html
    assert "every cell passed" in (tmp_path / "passing.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "'nothing' matches no notebook; choose from"),
        (["gdn", "-p", "modle", "x"], "no notebook here has a parameter 'modle'"),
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


def test_lab_copies_notebooks_only_into_a_folder_without_any(tmp_path):
    copy_shipped(tmp_path / "new")
    copies = sorted((tmp_path / "new").iterdir())
    assert [path.name for path in copies] == [path.name for path in shipped()]
    copies[0].write_text("my edits")
    copy_shipped(tmp_path / "new")
    assert copies[0].read_text() == "my edits"
