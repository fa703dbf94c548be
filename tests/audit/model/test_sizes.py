import random
import re
import shlex

import pytest

from kernellib.audit import UsageError
from kernellib.audit.model.sizes import parse_sizes

SPELLINGS = [
    (10**6, ["1_000_000", "1,000,000", "1.000.000", "1 000 000", "1'000'000", "1e6", "1E+6", "1.000e6", "10^6", "10⁶"]),
    (2**31 - 1, ["2**31-1", "2^31-1", "2 ^ 31 - 1", "(1<<31)-1", "0x7FFF_FFFF", "2,147,483,647", "2G-1", "2³¹-1"]),
    (131_072, ["128k", "128 K", "128Ki", "1<<17", "1 << 17", "131,072", "128*1024", "0.125M", "+131072", "131072.0"]),
    (128_256, ["128_256", "128\N{NO-BREAK SPACE}256"]),
    (32_768, ["32,768", "32 768"]),
    (3972, ["3,972", "03972"]),
    (524_289, ["524,289"]),
    (1500, ["1,500", "1.5e3"]),
    (0x1E3, ["0x1e3"]),
    (1_179_648, ["1.125M"]),
    (10**18, ["1e18"]),
    (-1, ["-1", "\N{MINUS SIGN}1"]),
    (range(1, 6), ["1..5", "1...5", "1 .. 5", "1…5", "1..=5", "1 to 5"]),
    (range(8193), ["0..8k", "0 ..8 K", "0..8,192", "0..2^13"]),
    (range(5, 6), ["5..5"]),
    (range(64, 1001, 64), ["64..1e3:64", "64 .. 1,000 : 64"]),
    (0.125, ["0.125", ".125", "1.25e-1"]),
    (True, ["true", "True"]),
    ("128", ["'128'", '"128"']),
]


@pytest.mark.parametrize(("text", "size"), [(text, size) for size, texts in SPELLINGS for text in texts])
def test_sizes_as_people_write_them(text, size):
    whole, split = [f"n={text}", "m=1"], ["n", "=", *text.split(" "), "m=", "1"]
    assert repr(parse_sizes(whole)) == repr(parse_sizes(split)) == repr({"n": size, "m": 1})


@pytest.mark.parametrize(
    "text",
    ["4bit", "8-bit", "3d", "1f1b", "7B", "80GB", "128x128", "2:4", "1.2.3", "e4m3", "0bit", "4 bit", "a=b", "../x"],
)
def test_text_stays_text(text):
    assert parse_sizes([f"mode={text}"]) == {"mode": text}


def test_one_string_is_split_as_a_command_line():
    assert parse_sizes("n=1 .. 4 k mode=4bit") == {"n": range(1, 4097), "mode": "4bit"}


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("1..128.000", ["128000", "or 128,"]),
        ("4.096", ["4096", "4.0960"]),
        ("1.500M", ["1500M", "1.5M"]),
        ("128,256,512", ["number 128256512", "128 and 256 and 512"]),
        ("1..128,256", ["number 128256", "128 and 256"]),
        ("64,512", ["number 64512", "64 and 512"]),
        ("100,200", ["number 100200", "100 and 200"]),
        ("127,128,129", ["number 127128129", "127 and 128 and 129"]),
        ("100 333", ["number 100333", "100 and 333"]),
        ("1,5M", ["1.5M", "list"]),
        ("1<<20-1", ["(1<<20)-1", "1<<(20-1)"]),
        ("0-100", ["0..100", "-100"]),
        ("1k\N{EN DASH}2k", ["1k..2k", "-1024"]),
    ],
)
def test_two_readings_are_both_named(text, readings):
    with pytest.raises(UsageError, match=re.escape(f"n={text}")) as refusal:
        parse_sizes(f"n={text}".split())
    assert [reading for reading in readings if reading not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("n", "not a size"),
        ("=4", "not a size"),
        ("n=", "no value"),
        ("n=4 heads", "'heads' is not a size"),
        ("mode=fast 4", "'4' is not a size"),
        ("n=1 n=2", "twice"),
        ("n=1:100", "write 1..100"),
        ("n=range(1,9)", "FIRST..LAST"),
        ("n=1..9:0", "step"),
        ("n=9..1", "reversed"),
        *((f"n={text}", "two ends") for text in ("1..", "..9", "1..2..3")),
        *((f"n={text}", "list") for text in ("1,2,4", "128, 256", "1k,2k", "1k 2k", "[128,256]", "8;16", "1024,2048")),
        *((f"n={text}", "whole number") for text in ("1.1k", "1.5..3", "1e999", "1e-999999999", "9**9**9", "2**63")),
        *((f"n={text}", "whole number") for text in ("1<<999", "256/128", "1..ten", "-" + "(" * 500 + "1")),
    ],
)
def test_bad_sizes(arguments, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_sizes(shlex.split(arguments))


def test_any_text_gives_a_value_or_a_message():
    pieces = ["0", "1", "12", "128", "000", *"..,, _-+*^<()[:;/kKex'²", "..", "**", "<<", "0x"]
    generator, kinds = random.Random(0), set()
    for _ in range(20_000):
        try:
            kinds.add(type(parse_sizes(["n=1" + "".join(generator.choices(pieces, k=generator.randrange(7)))])["n"]))
        except UsageError:
            kinds.add(UsageError)
    assert kinds == {int, float, range, str, UsageError}
