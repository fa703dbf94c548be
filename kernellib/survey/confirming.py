"""Runs a survey's faults on a GPU, under compute-sanitizer, on both sides of each threshold.

python -m kernellib.survey.confirming FILE.toml RESULT.json CONFIRMED.json
"""

import itertools
import json
import os
import re
import shutil
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernellib import _sanitizer
from kernellib._files import write_whole
from kernellib.audit.api import UsageError
from kernellib.survey.on_gpu import MARK, Trial
from kernellib.survey.plan import Entry, locate, read_plan

Fault = tuple[dict[str, Any], dict[str, Any]]

_OPTIONS = (
    *_sanitizer.IGNORE_API_ERRORS,
    # An invalid access then fails the next synchronisation, so that such a run cannot look successful.
    *("--destroy-on-device-error", "context"),
    *("--padding", "65536", "--print-limit", "1"),
)
_CONTEXT_GB = 3
_SECONDS_EACH = 180


def choose(result: dict[str, Any], most: int) -> list[Fault]:
    """Unconfirmed faults, the smallest first, taking turns among libraries and kinds, and within those among cases."""
    groups: dict[tuple[str, str], dict[str, list[Fault]]] = defaultdict(lambda: defaultdict(list))
    faults = [(case, it) for case in result["cases"] for it in case["kernels"] if it["first_failing"]]
    for case, kernel in sorted(faults, key=lambda fault: fault[1]["gigabytes"]):
        if kernel["confirmation"]["status"] != "confirmed" and (shown := _visible_fault(kernel)):
            groups[case["package"], shown["kind"]][case["name"]].append((case, kernel))
    return _in_turns([_in_turns(list(cases.values())) for cases in groups.values()])[:most]


def _in_turns(queues: list[list[Fault]]) -> list[Fault]:
    return [fault for turn in itertools.zip_longest(*queues) for fault in turn if fault]


def _visible_fault(kernel: dict[str, Any]) -> dict[str, Any] | None:
    """The sanitizer cannot see a wrong address that stays inside its tensor."""
    for fault in kernel["faults"]:
        if fault["kind"] in ("grid-limit", "misaligned") or (
            fault["landing"] and not fault["landing"]["inside_storage"]
        ):
            return fault
    return None


def plan_trial(entry: Entry, case: dict[str, Any], kernel: dict[str, Any]) -> Trial:
    ((name, size),) = kernel["first_failing"].items()
    fault, below = _visible_fault(kernel), size - case["search"]["step"]
    assert fault is not None
    landing = fault["landing"] or {"offset_bytes": 0, "storage_bytes": 0}
    sides = {"below": below, "at": size} if below >= case["search"]["first"] else {"at": size}
    others = [it for it in case["kernels"] if it["first_failing"] and it is not kernel]
    return Trial(
        call=str(entry.folder / entry.call),
        sides={side: case["sizes"] | {name: value} for side, value in sides.items()},
        kernel=kernel["kernel"].partition(" ")[0],  # Without the module that tells kernels of one name apart.
        faulty_too=[it["kernel"] for it in others if it["first_failing"][name] <= size],
        tensor=fault["tensor"],
        reach_bytes=max(-landing["offset_bytes"], landing["offset_bytes"] - landing["storage_bytes"], 0),
        config=fault.get("config"),
    )


def judge(trial: Trial, kind: str, output: str) -> dict[str, Any]:
    """Confirmed only if the smaller size ran well, and at the threshold this very kernel failed as was predicted."""
    said = _outcomes(output)
    report = re.search(r"(Invalid __global__ .*)\n=+\s+at (.*)", output)
    below, at = said.get("below"), said.get("at")
    evidence = f"{report[1]} at {report[2]}" if report else (at or below or {}).get("error") or output.strip()[-300:]
    if "below" in trial.sides and not _ran_well(below):
        status = "contradicted" if report else "unconfirmed"
    elif kind != "grid-limit" and report:
        # The access may kill the process before it prints its outcome.
        status = "confirmed" if trial.kernel.partition(".")[0] in report[2] else "unconfirmed"
    elif at is None or not at["launches"]:
        status = "unconfirmed"
    elif kind == "grid-limit" and at["refused"]:
        status = "confirmed" if "invalid" in at["error"].lower() else "unconfirmed"
    else:
        status, evidence = ("unconfirmed", evidence) if at["error"] else ("contradicted", "nothing went wrong")
    return {"status": status, "method": "compute-sanitizer", "evidence": evidence.strip()}


def _outcomes(output: str) -> dict[str, dict[str, Any]]:
    return {it["side"]: it for it in map(json.loads, re.findall(f"{MARK}(.*)", output))}


def _ran_well(outcome: dict[str, Any] | None) -> bool:
    return outcome is not None and not outcome["error"]


def _run(trial: Trial, kind: str, seconds: float) -> dict[str, Any]:
    """Each size has a process of its own, so that the first leaves all its memory to the second."""
    output, deadline = "", time.monotonic() + seconds
    for side in trial.sides:
        output += _under_sanitizer(trial, side, max(deadline - time.monotonic(), 1))
        if not _ran_well(_outcomes(output).get(side)):
            break
    return judge(trial, kind, output)


def _under_sanitizer(trial: Trial, side: str, seconds: float) -> str:
    # A CuTe DSL kernel's symbol is not its name.
    only = ["--kernel-name", f"kns={trial.kernel}"] if trial.kernel.isidentifier() else []
    child = ["-m", "kernellib.survey.on_gpu", side, json.dumps(asdict(trial))]
    done = _sanitizer.run(child, [*_OPTIONS, *only], seconds, OMP_NUM_THREADS="1")
    return done.stderr + done.stdout


def confirm(
    entries: list[Entry], result: dict[str, Any], out: Path, most: int, seconds: float, card: dict[str, Any]
) -> None:
    """`out` is written again after each fault, so that a run that is cut short keeps what it has."""
    by_name, deadline = {entry.name: entry for entry in entries}, time.monotonic() + seconds
    turn, free_gb = threading.Condition(), card["gigabytes"]

    def confirm_one(fault: Fault) -> None:
        nonlocal free_gb
        case, kernel = fault
        trial, shown = plan_trial(by_name[case["name"]], case, kernel), _visible_fault(kernel) or {}
        moved = trial.spacer_bytes and shown["landing"]["storage_bytes"] + 2 * trial.spacer_bytes
        needed = min(kernel["gigabytes"] + moved / 1e9 + _CONTEXT_GB, card["gigabytes"])
        with turn:
            turn.wait_for(lambda: free_gb >= needed - 1e-6)
            free_gb -= needed
        left = min(deadline - time.monotonic(), _SECONDS_EACH)
        outcome = _run(trial, shown["kind"], left) if left >= 1 else {"status": "unconfirmed", "evidence": "no time"}
        with turn:
            free_gb += needed
            turn.notify_all()
            kernel["confirmation"] = outcome | {"device": card["device"], "versions": card["versions"]}
            write_whole(out, json.dumps(result, indent=1) + "\n")
            print(f"{outcome['status']}: {case['name']}, {kernel['kernel']}: {outcome['evidence']}", flush=True)

    chosen = choose(result, most)
    if missing := {case["name"] for case, _ in chosen} - set(by_name):
        raise UsageError(f"The result has the case {min(missing)}, and the survey's file has not.")
    write_whole(out, json.dumps(result, indent=1) + "\n")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(confirm_one, chosen))


def _main(
    file: str,
    result: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="What `kernellib survey --json` printed.")
    ],
    out: Annotated[Path, typer.Argument(dir_okay=False, help="The same, with the confirmations. May be RESULT.")],
    most: Annotated[int, typer.Option(min=1, help="How many faults to run.")] = 20,
    seconds: Annotated[float, typer.Option(min=1, help="The limit for all of them.")] = 420,
) -> None:
    import torch

    from kernellib._machine import machine

    if not torch.cuda.is_available() or not shutil.which(_sanitizer.PROGRAM):
        raise typer.BadParameter("Confirming needs a GPU, and compute-sanitizer on the PATH.")
    card = machine(()) | {"gigabytes": torch.cuda.mem_get_info()[0] / 1e9}
    print(f"{card['gigabytes']:.0f} GB of the {card['device']} are free.", flush=True)
    try:
        confirm(read_plan(locate(file)), json.loads(result.read_text(encoding="utf-8")), out, most, seconds, card)
    except (UsageError, json.JSONDecodeError) as error:
        raise typer.BadParameter(str(error)) from None


if __name__ == "__main__":
    typer.run(_main)
