"""Writes a survey's result over an earlier one, without losing what was confirmed on a GPU."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernellib._files import write_whole
from kernellib.audit.api import UsageError
from kernellib.survey.plan import Entry


def check_destination(path: Path, chosen: Sequence[Entry] | None) -> None:
    """Refuses before the long work starts. `chosen` are the cases to run, if they are only some of the survey's."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"--store cannot write {path}. Name a file in a folder that exists and is writable.")
    stored = {case["name"] for case in _read(path)["cases"]}
    if chosen is not None and (lost := stored - {entry.name for entry in chosen}):
        raise UsageError(f"{path} also has the case {min(lost)}, which would be lost. Drop --only, or name a new file.")


def store(result: dict[str, Any], path: Path) -> None:
    """Copies the confirmations into `result`, too."""
    confirmations = {key: kernel["confirmation"] for key, kernel in _faulty_kernels(_read(path))}
    for key, kernel in _faulty_kernels(result):
        kernel["confirmation"] = confirmations.get(key, kernel["confirmation"])
    write_whole(path, json.dumps(result, indent=1) + "\n")


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"cases": []}
    try:
        result = json.loads(path.read_text(encoding="utf-8") or '{"cases": []}')
        list(_faulty_kernels(result))
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"{path} is not a survey's result, so --store leaves it alone. Name another file.") from None
    return result


def _faulty_kernels(result: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with a key that is equal where a GPU would repeat the same run and expect the same failure.

    The line is no part of the key, since another compiler may blame a neighbouring one.
    """
    for case in result["cases"]:
        setting = [result["versions"].get(case["package"]), *(case[key] for key in ("name", "call", "sizes", "arch"))]
        for kernel in case["kernels"]:
            if kinds := sorted({fault["kind"] for fault in kernel["faults"]}):
                yield json.dumps([setting, kernel["kernel"], kernel["first_failing"], kinds], sort_keys=True), kernel
