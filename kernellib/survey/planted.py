"""Plants faults in a scratch copy of the surveyed libraries, one at a time, and audits each.

python -m kernellib.survey.planted RESULT.json
"""

import ast
import importlib
import importlib.util
import json
import linecache
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from kernellib._files import write_whole
from kernellib.audit.api import Case, FunctionInFile, Options, Run, UsageError, checks_to_skip, open_session
from kernellib.survey.plan import FIELD, Entry, package_versions, read_plan

PLACES = FIELD.with_name("planted.toml")
_SECONDS_EACH = 600
# A wrong address is found without these, and some of the untouched kernels are not proved under them.
_LATER_CHECKS = ("race", "uninitialised")


class _WithoutCasts(ast.NodeTransformer):
    def visit_Call(self, call: ast.Call) -> ast.AST:
        self.generic_visit(call)
        match call:
            case (
                ast.Call(func=ast.Attribute(value=value, attr="to" | "cast"), args=[ast.Attribute(attr="int64")])
                | ast.Call(func=ast.Attribute(attr="cast"), args=[value, ast.Attribute(attr="int64")])
            ):
                return value
        return call


class _WithoutMasks(ast.NodeTransformer):
    def visit_keyword(self, keyword: ast.keyword) -> ast.AST | None:
        return None if keyword.arg in ("mask", "other") else keyword


class _WithoutAtomics(ast.NodeTransformer):
    def visit_Attribute(self, name: ast.Attribute) -> ast.AST:
        return ast.Attribute(name.value, "store") if name.attr == "atomic_add" else name


class _WithoutRounding(ast.NodeTransformer):
    def visit_Call(self, call: ast.Call) -> ast.AST:
        match call:
            case ast.Call(func=ast.Attribute(attr="cdiv"), args=[size, tile]):
                return ast.BinOp(size, ast.FloorDiv(), tile)
        return self.generic_visit(call)


class _WithoutIndex(ast.NodeTransformer):
    def __init__(self, index: str) -> None:
        self._index = index

    def visit_Name(self, name: ast.Name) -> ast.AST:
        return ast.Constant(0) if name.id == self._index else name


_OF_ADDRESSES = {"cast": _WithoutCasts, "mask": _WithoutMasks}
_REMOVERS = _OF_ADDRESSES | {"atomic": _WithoutAtomics, "rounding": _WithoutRounding}


def edits_of(place: dict[str, Any]) -> list[tuple[str, int]]:
    """What to remove, and from which line."""
    indices = [(f"index {name}", line) for name, lines in place.get("index", {}).items() for line in lines]
    return [(what, line) for what in _REMOVERS for line in place.get(what, ())] + indices


def without(what: str, source: str, line: int) -> str:
    """`source` with something removed from the statement on that line: a key of `planted.toml`, or "index NAME"."""
    lines = source.split("\n")
    text = lines[line - 1]
    statement = text.lstrip()
    remover = _REMOVERS[what]() if what in _REMOVERS else _WithoutIndex(what.removeprefix("index "))
    changed = ast.unparse(remover.visit(ast.parse(statement)))
    if changed == ast.unparse(ast.parse(statement)):
        raise ValueError(f"line {line} has no {what} to remove. Is this the release that {PLACES.name} names?")
    lines[line - 1] = text.removesuffix(statement) + changed
    return "\n".join(lines)


def reload_and_run(module: str, case: Case, sizes: dict[str, Any]) -> None:
    """Runs in the worker, which thus imports the rest of a library only once."""
    sys.dont_write_bytecode = True
    linecache.checkcache()
    if module in sys.modules:
        importlib.reload(sys.modules[module])
    case.load()(**sizes)


def plant(entries: dict[str, Entry], places: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    if not places:
        return
    runner = FunctionInFile(Path(__file__), "reload_and_run")
    with tempfile.TemporaryDirectory(prefix="kernellib-planted-") as scratch:
        for package in {place["module"].partition(".")[0] for place in places}:
            spec = importlib.util.find_spec(package)
            if spec is None or spec.origin is None:
                raise UsageError(f"{package} is not installed as a folder of source files.")
            shutil.copytree(Path(spec.origin).parent, Path(scratch, package), ignore=shutil.ignore_patterns("*.pyc"))
        with (
            mock.patch.object(sys, "path", [scratch, *sys.path]),
            open_session(runner, Options(all_configs=False, timeout=_SECONDS_EACH * len(places))) as session,
        ):
            for place in places:
                entry, file = entries[place["case"]], Path(*place["module"].split(".")).with_suffix(".py")
                sizes = {name: place["size"] if isinstance(it, range) else it for name, it in entry.sizes.items()}
                arguments = {"module": place["module"], "case": entry.case, "sizes": sizes}
                original = Path(scratch, file).read_text(encoding="utf-8")
                edits, runs = edits_of(place), []
                of_addresses = all(what in _OF_ADDRESSES for what, _ in edits)
                session.options = replace(session.options, skip=checks_to_skip(_LATER_CHECKS if of_addresses else ()))
                # The untouched file comes last, which also puts it back for the next case.
                for source in [*(without(what, original, line) for what, line in edits), original]:
                    Path(scratch, file).write_text(source, encoding="utf-8")
                    runs.append(session.run(arguments, quick=False))
                for (what, line), run in zip(edits, runs, strict=False):
                    planted = {"case": entry.name, "sizes": sizes, "file": str(file), "line": line, "removed": what}
                    yield planted | {"untouched": runs[-1].outcome} | _outcome(run)


def describe(row: dict[str, Any]) -> str:
    return f"{row['case']}: {row['file']}:{row['line']} without its {row['removed']}"


def _outcome(run: Run) -> dict[str, Any]:
    faults = sorted({(it.line, it.kind) for it in run.findings if it.severity == "fault"})
    return {"verdict": run.outcome, "blamed": [{"line": line, "kind": kind} for line, kind in faults]}


def _main(result: str) -> None:
    entries = {entry.name: entry for entry in read_plan(FIELD)}
    places = tomllib.loads(PLACES.read_text(encoding="utf-8"))["places"]
    versions, rows = package_versions([entries[place["case"]] for place in places]), []
    for row in plant(entries, places):
        print(f"{describe(row)}: {row['verdict']}", flush=True)
        rows.append(row)
    write_whole(Path(result), json.dumps({"versions": versions, "rows": rows}, indent=1) + "\n")
    sys.exit(any((row["untouched"], row["verdict"]) != ("clean", "fault") for row in rows))


if __name__ == "__main__":
    _main(*sys.argv[1:])
