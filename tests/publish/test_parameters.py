import math

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_notebook

from kernellib.publish.parameters import check_value, declared, inject, parse_value
from tests.publish.writing import report


def notebook(parameters, *cells):
    """It has no kernelspec."""
    tagged = new_code_cell(parameters, metadata={"tags": ["parameters"]})
    return new_notebook(cells=[tagged, *map(new_code_cell, cells)])


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("(3, 4)", (3, 4)),
        (" 3,4", (3, 4)),
        ("((1,), [2, (3, -4.5)], ())", ((1,), [2, (3, -4.5)], ())),
        ("{1, 2}", {1, 2}),
        ("set()", set()),
        ("{1: 'a', (2, 3): None}", {1: "a", (2, 3): None}),
        ("None", None),
        ("-7", -7),
        ("0x10", 16),
        ("b'a'", b"a"),
        ("-inf", -math.inf),
        ("1e999", math.inf),
        ('[nan, float("-inf"), math.inf, "inf"]', [math.nan, -math.inf, math.inf, "inf"]),
        ("'12'", "12"),
        *((text, text) for text in ["", "4bit_nc", 'it\'s "so"', "a\\b\nc", "{x}", "{[1]: 2}", "é=1..2", "exit()"]),
    ],
)
def test_a_value_arrives_as_it_was_typed(typed, value):
    prepared, names = notebook("x = 0"), {}
    inject(prepared, {"x": parse_value("x", typed)})
    exec(prepared.cells[1].source, names)
    assert repr(names["x"]) == repr(value)


def test_what_is_ambiguous_is_refused():
    with pytest.raises(ValueError, match=r'write 128_256 or "\(128, 256\)"'):
        parse_value("rows", "128,256")
    with pytest.raises(ValueError, match="write False"):
        check_value("timed", "false", True)
    with pytest.raises(ValueError, match="not a Python literal"):
        check_value("shape", "(3, 4", (1, 2))


@pytest.mark.parametrize(
    ("typed", "default"), [("128k", 4), ("2**10", 4), ("-.5f", 0.1), ("3x4", (1, 2)), ("no", True), ("OFF", True)]
)
def test_text_that_was_meant_as_a_literal_is_refused(typed, default):
    with pytest.raises(ValueError, match=r"write (False|it like its default)"):
        check_value("x", parse_value("x", typed), default)
    check_value("x", typed, "a default that is text")
    check_value("x", "auto", default)


def test_every_way_to_declare_a_parameter():
    source = """%matplotlib inline
import math
sizes = "slots=1..9"  # such as n=1
shape: tuple[int, ...] = (
    1,  # rows = tokens
    2,
)
options = dict(inner=1); größe = -inf
low, high = 0, 1
def helper(argument=1):
    local = 2
"""
    expected = {"sizes": "slots=1..9", "shape": (1, 2), "options": ..., "größe": -math.inf, "low": ..., "high": ...}
    assert declared(notebook(source)) == expected


def test_an_old_notebook_with_no_kernelspec_runs_with_a_tuple(tmp_path):
    old = notebook("shape = ()\nsizes = 'n=1'", "shape = 'of an earlier run'", "print(sum(shape), sizes)")
    old.cells[1].metadata.tags = ["injected-parameters"]
    old.nbformat_minor = 2
    for cell in old.cells:
        del cell["id"]
    nbformat.write(old, tmp_path / "old.ipynb")
    result = report(tmp_path / "old.ipynb", "-p", "shape", "(3, 4)", "-p", "sizes", "n=2", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    page = BeautifulSoup((tmp_path / "old.html").read_text(), "html.parser")
    assert page.select_one(".output_stdout").text.strip() == "7 n=2"
    assert "shape = (3, 4)" in (tmp_path / "index.html").read_text()
