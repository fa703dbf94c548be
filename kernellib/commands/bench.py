"""`kernellib bench`."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from kernellib._files import write_whole
from kernellib.commands._usage import refuse

FAMILIES = ("gdn", "turboquant", "sampling", "paged_decode", "moe", "fp4")
LADDERS = (*FAMILIES, "gdn_deferred")
NAMES = (*FAMILIES, *(f"{name}_ladder" for name in LADDERS), "engines", "audit")
CHOICES = f"{', '.join(FAMILIES)}, the speed ladder of one as in gdn_ladder, engines for vLLM with the plugin, or audit"


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FAMILY...]", help=f"Any of {CHOICES}. Every kernel family by default."),
    ] = None,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Store the result; keyed by family unless just one is named."),
    ] = None,
) -> None:
    """Time the kernels beside the peers that are installed. Each result is checked before it is timed."""
    chosen = list(dict.fromkeys(names or FAMILIES))
    if unknown := [name for name in chosen if name not in NAMES]:
        refuse(f"there is no benchmark {unknown[0]!r}; choose from {CHOICES}")
    if json_file and (json_file.is_dir() or not os.access(json_file.parent, os.W_OK)):
        refuse(f"--json cannot write {json_file}; name a file in a folder that exists and is writable")
    if "engines" in chosen and not importlib.util.find_spec("vllm"):
        refuse("the engines benchmark runs vLLM, which is not installed; docs/engines.md has stored results")
    if chosen != ["audit"]:
        import torch

        if not torch.cuda.is_available():
            refuse("timing a kernel needs a CUDA device, and torch sees none; docs/benchmarks.md has stored results")

    results = {name: _run_and_show(name) for name in chosen}
    if json_file:
        stored = results[chosen[0]] if names and len(chosen) == 1 else results
        write_whole(json_file, json.dumps(stored, indent=1) + "\n")


def _run_and_show(name: str) -> dict[str, Any]:
    if name.endswith("_ladder"):
        from kernellib.ladders.ladder import show

        result = importlib.import_module(f"kernellib.ladders.{name.removesuffix('_ladder')}").LADDER.measure()
        show(result)
    else:
        module = importlib.import_module(f"kernellib.bench.{'auditor.measuring' if name == 'audit' else name}")
        result = module.run()
        module.show(result)
    return result
