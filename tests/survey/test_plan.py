import ast
import subprocess
import sys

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


def test_text_stays_text(write):
    texts = ["4bit", "128x128", "2:4", "true", "", "[1, 2]", "../weights", "'8'"]
    lines = [f'sizes.text{number} = "{text}"' for number, text in enumerate(texts)]
    (entry,) = read_plan(write(CASE + "\n".join([*lines, 'sizes.forced.text = "3,4"', "sizes.scale = 1.125"])))
    assert list(entry.sizes.values()) == [*texts, "3,4", 1.125]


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
        (CASE + "timeout = true", "timeout is True. It must be a number"),
        (CASE + "all_configs = 1", "must be true or false"),
        (CASE + 'sizes = { n = "1..9" }\naccept = 2.5', "accept is 2.5. It must be a size"),
        ("memory_gb = inf\n" + CASE, "s.toml: memory_gb is inf. It must be a positive number"),
        (CASE + "timeout = nan", "positive"),
        (CASE + "memory_gb = 1.000", "memory_gb = 1.000 may be 1000, with a dot between thousands, or 1,"),
        ("timeout = 3.600\n" + CASE, "may be 3600, with a dot between thousands, or 3.6,"),
        (CASE + "memory_gb = 0", "positive"),
        (CASE + 'arch = "hopper"', "sm_90"),
        (CASE + "sizes = { n = [1, 9] }", 'a range such as "1..1M"'),
        (CASE + 'sizes = { n = "9..1" }', "reversed"),
        (CASE + 'sizes = { n = "1-9" }', "write 1..9"),
        (CASE + 'sizes = { n = "1..128.000" }', "may be 128000, with a dot between thousands, or 128,"),
        (CASE + "sizes = { n = 128.000 }", "may be 128000, with a dot between thousands, or 128,"),
        (CASE + 'sizes = { n = "1..1M" }\naccept = 64.500', "may be 64500, with a dot between thousands, or 64.5,"),
        (CASE + 'sizes = { n = "128,256,512" }', "the one number 128256512, or the list of 128 and 256 and 512"),
        (CASE + 'sizes = { form = "a = b", m = 4, n = 1..1M, k = 2 }', 'write n = "1..1M".'),
        (CASE + "[cases.a.sizes]\nn = 1 .. 100,000  # tokens\n", 'write n = "1 .. 100,000".'),
        (CASE + "sizes = { n = 2**31 }", 'write n = "2**31".'),
        (CASE + "sizes.mode = 4bit", 'write mode = "4bit".'),
        (CASE + "accept = “128k”", 'write accept = "128k".'),
        (f"```toml\n{CASE}```", "fence from a Markdown page"),
        (CASE + "all_configs = True", "true in small letters"),
        (CASE + "timeout =\N{NO-BREAK SPACE}5", "U+00A0"),
        ('[cases.a]\ncall = "kk.py:f"', "Did you mean k.py?"),
        ('[cases.llama-3.1]\ncall = "k.py:f"', "needs quotes"),
        (CASE + 'sizes = { n = "1..12x" }', "not a whole number"),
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


def test_only_a_survey_loads_pydantic():
    code = "import sys, kernellib.ops, kernellib.cli, kernellib.audit; sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
