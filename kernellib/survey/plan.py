"""Reads a survey's TOML file. Every mistake that the text can show is raised before any case runs."""

import difflib
import fnmatch
import importlib.metadata
import math
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernellib.audit.auditing import DEFAULT_ARCH, Options, ranged_size
from kernellib.audit.cases import Case, find_case
from kernellib.audit.errors import UsageError
from kernellib.audit.sizes import parse_sizes, spell

FIELD = Path(__file__).with_name("field") / "field.toml"
OWN = FIELD.with_name("own.toml")
# One search for each kernel, on cores that other cases share.
_DEFAULT_TIMEOUT = 600

_TEXT, _NUMBER = ((str,), "text in quotes"), ((int, float), "a number")
# These may stand at the top of the file too, for every case.
_SETTINGS = {
    "arch": _TEXT,
    "all_configs": ((bool,), "true or false"),
    "timeout": _NUMBER,
    "memory_gb": _NUMBER,
    "package": _TEXT,
}
_CASE_KEYS = _SETTINGS | {
    "call": _TEXT,
    "sizes": ((dict,), 'a table, such as { tokens = "1..1M", width = 4096 }'),
    "accept": ((int, str), 'a size, such as 131072 or "128k"'),
    "note": _TEXT,
}
_FILE_KEYS = _SETTINGS | {"cases": ((dict,), "tables such as [cases.swiglu]")}
_LOOKS_LIKE_A_SIZE = re.compile(r"\s*[-+(]?\d|\s*\.\.\s*\d")


@dataclass(frozen=True)
class Entry:
    name: str
    # As the file has it, and the folder that it counts from.
    call: str
    folder: Path
    case: Case
    sizes: dict[str, Any]
    options: Options
    memory_gb: float | None = None
    # Only sizes up to this one must be clean.
    accept: int | None = None
    # The distribution under audit, whose version the result records.
    package: str | None = None
    note: str = ""


def locate(file: str) -> Path:
    return Path(file) if Path(file).is_file() else {"field": FIELD, "own": OWN}.get(file, Path(file))


def read_plan(path: Path, only: Sequence[str] = ()) -> list[Entry]:
    """The cases whose names match one of the shell patterns in `only`, or all of them."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=_number)
        _check_keys(document, _FILE_KEYS)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None
    tables = document.pop("cases", {})
    if not tables:
        raise UsageError(f'{path} lists no case. Add [cases.NAME], with call = "file.py:function".')
    entries = []
    for name, table in tables.items():
        try:
            entries.append(_entry(name, table, document, path.parent))
        except UsageError as error:
            raise UsageError(f"{path}, case {name}: {error}") from None
    for pattern in only:
        if not fnmatch.filter(tables, pattern):
            raise UsageError(f"No case in {path} matches {pattern!r}.{_suggestion(pattern, list(tables))}")
    return [entry for entry in entries if not only or any(fnmatch.fnmatch(entry.name, it) for it in only)]


def package_versions(entries: Sequence[Entry]) -> dict[str, str]:
    names = dict.fromkeys(["torch", "triton", "nvidia-cutlass-dsl", *(it.package for it in entries if it.package)])
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    if missing := [name for name, distribution in found.items() if distribution is None]:
        raise UsageError(
            f"The cases need {', '.join(missing)}. Install what is missing, or choose other cases with --only. "
            "For the field survey, install kernellib with its extra, as in '.[survey]'."
        )
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _number(text: str) -> int | float:
    """TOML calls 1e6 a float, and people mean a size by it."""
    value = float(text)
    return int(value) if "e" in text.lower() and value.is_integer() else value


def _suggestion(word: str, choices: list[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word.lower(), choices, n=1))


def _check_keys(table: dict[str, Any], known: dict[str, Any]) -> None:
    for key, value in table.items():
        if key not in known:
            raise UsageError(f"{key!r} is no key here. There are: {', '.join(known)}.{_suggestion(key, list(known))}")
        types, wanted = known[key]
        if type(value) not in types:
            raise UsageError(f"{key} is {value!r}. It must be {wanted}.")


def _entry(name: str, table: Any, defaults: dict[str, Any], folder: Path) -> Entry:
    if not isinstance(table, dict):
        raise UsageError(f"It is {table!r}, and must be a table: [cases.{name}].")
    if inner := [key for key, value in table.items() if isinstance(value, dict) and "call" in value]:
        raise UsageError(f'A name with a dot needs quotes: [cases."{name}.{inner[0]}"].')
    _check_keys(table, _CASE_KEYS)
    table = defaults | table
    if "call" not in table:
        raise UsageError('It needs a call, such as call = "cases.py:swiglu".')
    sizes = {key: _size(key, value) for key, value in table.get("sizes", {}).items()}
    case, sizes = find_case(str(folder / table["call"]), sizes)
    memory_gb = table.get("memory_gb")
    if memory_gb is not None and not 0 < memory_gb < math.inf:
        raise UsageError(f"memory_gb is {memory_gb}. It must be a positive number.")
    options = Options(
        table.get("arch", DEFAULT_ARCH), table.get("all_configs", False), table.get("timeout", _DEFAULT_TIMEOUT)
    )
    accept, labels = _accepted(table.get("accept"), sizes), (table.get("package"), table.get("note", ""))
    return Entry(name, table["call"], folder.absolute(), case, sizes, options, memory_gb, accept, *labels)


def _size(name: str, value: Any) -> Any:
    if type(value) not in (int, float, bool, str):
        raise UsageError(f'{name} is {value!r}. It must be a number, true, false, text, or a range such as "1..1M".')
    is_size = isinstance(value, str) and _LOOKS_LIKE_A_SIZE.match(value)
    return parse_sizes([f"{name}={value}"])[name] if is_size else value


def _accepted(value: int | str | None, sizes: dict[str, Any]) -> int | None:
    name = ranged_size(sizes)
    if value is None:
        return None
    if name is None:
        raise UsageError('accept needs a size to search, such as sizes = { tokens = "1..1M" }.')
    accept, searched = parse_sizes([f"accept={value}"])["accept"], sizes[name]
    if isinstance(accept, range) or not searched.start <= accept < searched.stop:
        raise UsageError(f"accept is {spell(accept)}. It must be one size within {name}={spell(searched)}.")
    return searched[(accept - searched.start) // searched.step]
