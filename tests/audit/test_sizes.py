import pytest

from kernellib.audit import UsageError
from kernellib.audit.sizes import parse_sizes


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1_000_000", 10**6),
        ("1,000,000", 10**6),
        ("1e6", 10**6),
        ("2.5e3", 2500),
        ("1e18", 10**18),
        ("2**31-1", 2**31 - 1),
        ("128k", 131_072),
        ("1.5M", 1_572_864),
        ("-1", -1),
        ("0..8k", range(8193)),
        ("5..5", range(5, 6)),
        ("64..1e3:64", range(64, 1001, 64)),
    ],
)
def test_sizes_as_people_write_them(text, size):
    assert parse_sizes([f"n={text}"]) == {"n": size}


@pytest.mark.parametrize(
    "arguments",
    [
        "n",
        "=4",
        "n=",
        "n=1.5",
        "n=ten",
        "n=True",
        "n=1e999",
        "n=9**9**9",
        "n=2**63",
        "n=1..",
        "n=1..2..3",
        "n=1..9:0",
        "n=1 n=2",
        "n=len('a')",
    ],
)
def test_bad_sizes(arguments):
    with pytest.raises(UsageError):
        parse_sizes(arguments.split())
