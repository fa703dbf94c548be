"""Reads the two environment variables."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from kernellib.engines._errors import PluginError

KERNELS, VERIFY = "KERNELLIB_KERNELS", "KERNELLIB_VERIFY"
FAMILIES = ("gdn", "turboquant", "paged_decode", "sampling", "moe")
YES, NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off", "none")
EXPECTED = f"all, or some of {', '.join(FAMILIES)} with commas between them; all,-moe leaves one out"


class Settings(NamedTuple):
    families: frozenset[str]
    named: frozenset[str]  # The families that were asked for by name, and not through "all".
    verify: bool


def read_settings(environment: Mapping[str, str]) -> Settings | None:
    """None means that the switch is off."""
    kernels, verify = (_plain(environment.get(name, "")) for name in (KERNELS, VERIFY))
    if verify not in (*YES, *NO):
        raise PluginError(f"{VERIFY} is {environment[VERIFY]!r}; expected 1 or 0")
    if kernels in NO:
        if verify in YES:
            raise PluginError(f"{VERIFY} is on, but {KERNELS} is off, so nothing would be compared; set {KERNELS}=all")
        return None
    named: set[str] = set()
    left_out: set[str] = set()
    for word in re.findall(r"""[^\s,;"'\[\]]+""", "all" if kernels in YES else kernels):
        name = word.removeprefix("-").replace("-", "_")
        if name not in FAMILIES and word != "all":
            raise PluginError(f"{KERNELS} names {word!r}, which is no family; expected {EXPECTED}")
        (left_out if word.startswith("-") else named).add(name)
    families = frozenset(FAMILIES if "all" in named else named) - left_out
    if not families:
        raise PluginError(f"{KERNELS} is {environment[KERNELS]!r}, which leaves no family; expected {EXPECTED}")
    return Settings(families, families & named, verify in YES)


def _plain(value: str) -> str:
    """Docker's and systemd's environment files can leave quotes in a value."""
    return value.strip().strip("\"'").strip().lower()
