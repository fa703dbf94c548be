"""Reads a survey's TOML file. Every mistake that the text can show is raised before any case runs."""

import fnmatch
import importlib.metadata
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from kernellib.audit.api import (
    DEFAULT_ARCH,
    FOR_A_SURVEY,
    Case,
    Options,
    UsageError,
    checks_to_skip,
    find_case,
    parse_value,
    ranged_size,
    spell,
    suggestion,
    two_readings_of_a_dot,
)
from kernellib.survey.document import PaddedFloat, read_document

FIELD = Path(__file__).with_name("field") / "field.toml"
OWN = FIELD.with_name("own.toml")

_TEXT, _NUMBER = "text in quotes", "a number, without quotes"


class _Settings(BaseModel, strict=True, extra="forbid"):
    """These may stand at the top of the file too, for every case. A description completes "It must be ..."."""

    arch: str = Field(DEFAULT_ARCH, description=_TEXT)
    all_configs: bool = Field(Options.all_configs, description="true or false")
    # Longer than an audit's, since each kernel has a search of its own, on cores that other cases share.
    timeout: int | float = Field(600, description=_NUMBER)
    skip: str | list = Field([], description='a list of checks, such as ["misaligned"]')
    memory_gb: int | float | None = Field(None, gt=0, lt=math.inf, description="a positive number, without quotes")
    package: str | None = Field(None, description=_TEXT)


class _Case(_Settings):
    call: str | None = Field(None, description=_TEXT)
    sizes: dict[str, Any] = Field({}, description='a table, such as { tokens = "1..1M", width = 4096 }')
    accept: int | str | None = Field(None, description='a size, such as 131072 or "128k"')
    note: str = Field("", description=_TEXT)


class _File(_Settings):
    cases: dict[str, Any] = Field({}, description="tables such as [cases.swiglu]")


_Table = TypeVar("_Table", bound=_Settings)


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
    document = read_document(path)
    try:
        tables = _validated(_File, document).cases
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    document.pop("cases", None)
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
            raise UsageError(f"No case in {path} matches {pattern!r}.{suggestion(pattern, tables)}")
    return [entry for entry in entries if not only or any(fnmatch.fnmatch(entry.name, it) for it in only)]


def package_versions(entries: Sequence[Entry]) -> dict[str, str]:
    names = dict.fromkeys(["torch", "triton", "nvidia-cutlass-dsl", *(it.package for it in entries if it.package)])
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    if missing := [name for name, distribution in found.items() if distribution is None]:
        raise UsageError(
            f"The cases need {', '.join(missing)}. Install what is missing, or leave those cases out. "
            "For the field survey, run `make survey` in a checkout. The extra '.[survey]' has all but vLLM and SGLang."
        )
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _refuse_padded_float(name: str, value: Any) -> None:
    if isinstance(value, PaddedFloat):
        raise UsageError(f"{name} = {two_readings_of_a_dot(str(value))}")


def _validated(model: type[_Table], table: dict[str, Any]) -> _Table:
    for name, value in table.items():
        _refuse_padded_float(name, value)
    try:
        return model.model_validate(table)
    except ValidationError as error:
        key, known = str(error.errors()[0]["loc"][0]), model.model_fields
        if key in known:
            raise UsageError(f"{key} is {table[key]!r}. It must be {known[key].description}.") from None
        raise UsageError(f"{key!r} is no key here. There are: {', '.join(known)}.{suggestion(key, known)}") from None


def _entry(name: str, table: Any, defaults: dict[str, Any], folder: Path) -> Entry:
    if not isinstance(table, dict):
        raise UsageError(f"It is {table!r}, and must be a table: [cases.{name}].")
    if inner := [key for key, value in table.items() if isinstance(value, dict) and "call" in value]:
        raise UsageError(f'A name with a dot needs quotes: [cases."{name}.{inner[0]}"].')
    given = _validated(_Case, defaults | table)
    if given.call is None:
        raise UsageError('It needs a call, such as call = "cases.py:swiglu".')
    case, sizes = find_case(str(folder / given.call), {key: _size(key, value) for key, value in given.sizes.items()})
    options = Options(given.arch, given.all_configs, given.timeout, FOR_A_SURVEY, checks_to_skip(given.skip))
    accept, labels = _accepted(given.accept, sizes), (given.package, given.note)
    return Entry(name, given.call, folder.absolute(), case, sizes, options, given.memory_gb, accept, *labels)


def _size(name: str, value: Any) -> Any:
    _refuse_padded_float(name, value)
    match value:
        case {"text": str(text)} if len(value) == 1:
            return text
    if type(value) not in (int, float, bool, str):
        raise UsageError(f'{name} is {value!r}. It must be a number, true, false, text, or a range such as "1..1M".')
    return parse_value(name, value) if isinstance(value, str) else value


def _accepted(value: int | str | None, sizes: dict[str, Any]) -> int | None:
    name = ranged_size(sizes)
    if value is None:
        return None
    if name is None:
        raise UsageError('accept needs a size to search, such as sizes = { tokens = "1..1M" }.')
    accept, searched = _size("accept", value), sizes[name]
    if not isinstance(accept, int) or not searched.start <= accept < searched.stop:
        raise UsageError(f"accept is {spell(accept)}. It must be one size within {name}={spell(searched)}.")
    return searched[(accept - searched.start) // searched.step]
