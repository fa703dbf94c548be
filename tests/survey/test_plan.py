import ast

import pytest
from typer.testing import CliRunner

from kernellib.cli import app
from kernellib.survey.plan import FIELD, OWN, read_plan

CASE = '[cases.a]\ncall = "k.py:f"\n'


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "k.py").touch()
        (tmp_path / "s.toml").write_text(text, encoding=encoding)
        return tmp_path / "s.toml"

    return write


def test_sizes_and_defaults_as_people_write_them(write):
    sizes = 'sizes = { n = "64..1M:64", width = "4k", many = 1e6, eps = 1e-6, scale = 1.0, form = "chunk", on = true }'
    text = f'timeout = 5\narch = "sm_80"\n{CASE}{sizes}\naccept = "100,000"\ntimeout = 7'
    (entry,) = read_plan(write(text.replace("\n", "\r\n"), "utf-8-sig"))
    expected = {"n": range(64, 2**20 + 1, 64), "width": 4096, "many": 10**6, "eps": 1e-6, "scale": 1.0}
    assert repr(entry.sizes) == repr(expected | {"form": "chunk", "on": True})
    assert (entry.options.timeout, entry.options.arch, entry.accept) == (7, "sm_80", 99_968)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no case"),
        ("[cases.a\n", "line 1"),
        (CASE + CASE, "twice"),
        ("[[cases]]\ncall = 'k.py:f'", "such as [cases.swiglu]"),
        ("[case.a]", "Did you mean cases?"),
        ("[cases]\na = 1", "must be a table"),
        ("[cases.a]", "case a: It needs a call"),
        ('[cases.a]\ncall = "missing.py:f"', "There is no file"),
        (CASE + "acept = 4", "Did you mean accept?"),
        (CASE + 'timeout = "1m"', "must be a number"),
        (CASE + "timeout = nan", "positive"),
        (CASE + "memory_gb = 0", "positive"),
        (CASE + 'arch = "hopper"', "sm_90"),
        (CASE + "sizes = { n = [1, 9] }", 'a range such as "1..1M"'),
        (CASE + 'sizes = { n = "9..1" }', "reversed"),
        (CASE + 'sizes = { n = "1-9" }', "write n=1..9"),
        ('[cases.llama-3.1]\ncall = "k.py:f"', "needs quotes"),
        (CASE + 'sizes = { n = "12x" }', "not a whole number"),
        (CASE + 'sizes = { n = "1..9", m = "1..9" }', "Only one size"),
        (CASE + "accept = 4", "accept needs a size to search"),
        (CASE + 'sizes = { n = "1..9" }\naccept = 10', "within n=1..9"),
        (CASE + 'package = "no-such-distribution"', "need no-such-distribution"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(write, text, message):
    done = CliRunner().invoke(app, ["survey", str(write(text)), "--json"])
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_other_wrong_usage(write, tmp_path):
    def refusal(*arguments):
        return CliRunner().invoke(app, ["survey", *map(str, arguments)]).stderr

    assert "Save it as UTF-8" in refusal(write(CASE, "utf-16"))
    assert "No such file" in refusal(tmp_path / "missing.toml")
    assert "Did you mean liger-swiglu?" in refusal("field", "--only", "liger-swigl")


@pytest.mark.parametrize("file", [FIELD, OWN], ids=lambda file: file.name)
def test_each_shipped_case_takes_its_sizes(file):
    for entry in read_plan(file):
        definitions = ast.parse(entry.case.path.read_text()).body
        (arguments,) = (it.args for it in definitions if getattr(it, "name", "") == entry.case.name)
        names = [argument.arg for argument in arguments.args]
        assert set(names[: len(names) - len(arguments.defaults)]) <= set(entry.sizes) <= set(names), entry.name
