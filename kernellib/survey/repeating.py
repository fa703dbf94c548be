"""Repeats one part of the field survey and of the planted faults, and compares it with the stored results.

python -m kernellib.survey.repeating NUMBER    Any number names a part, since the parts are counted round and round.
"""

import itertools
import sys
import tomllib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from kernellib import stored
from kernellib.survey import planted
from kernellib.survey.plan import FIELD, read_plan
from kernellib.survey.results import CaseResult
from kernellib.survey.running import run_survey

_N_CORES = 2
# For each core. The stored times leave out compiling, so a part takes longer with an empty compile cache.
SECONDS = 130
# Each planted fault takes a compilation and one run, and each place an import and a run of the untouched file.
_SECONDS_PER_PLANTED_FAULT, _SECONDS_PER_PLACE = 3, 10


@dataclass
class Job:
    """The work of one core."""

    places: list[dict[str, Any]]
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        n_faults = sum(len(planted.edits_of(place)) for place in self.places)
        planting = _SECONDS_PER_PLACE * len(self.places) + _SECONDS_PER_PLANTED_FAULT * n_faults
        return planting + sum(min(case["seconds"], SECONDS) for case in self.cases)


def divide(cases: list[CaseResult], places: list[dict[str, Any]]) -> list[list[Job]]:
    """As few parts as keep to the time, by the stored times. Each has a job for each core."""
    for n_parts in itertools.count(1):
        jobs = [Job(places[number::n_parts] if number < n_parts else []) for number in range(n_parts * _N_CORES)]
        for case in sorted(cases, key=lambda case: -case["seconds"]):
            min(jobs, key=lambda job: job.seconds).cases.append(case)
        if all(job.seconds <= SECONDS for job in jobs):
            break
    return [jobs[number::n_parts] for number in range(n_parts)]


def differences(old: CaseResult, new: CaseResult) -> Iterator[str]:
    """What has changed in a case, leaving out whatever a lack of time can explain."""
    cut_short = _ran_out_of_time(old) or _ran_out_of_time(new)
    fewer_sizes = any(_left_out_sizes(case["search"]) for case in (old, new) if case["search"])
    before, after = ({it["kernel"]: it for it in case["kernels"]} | {"the case": case} for case in (old, new))
    for name in before | after:
        was, now = before.get(name), after.get(name)
        if _summary(was) == _summary(now):
            continue
        # A search that skips sizes may miss a fault or a kernel, or only one of the two may reach an unproved size.
        may_be_missed = cut_short or (fewer_sizes and (None in (was, now) or _first_failing(was) < _first_failing(now)))
        if not may_be_missed or _first_failing(now) < _first_failing(was) or (now and now["verdict"] == "error"):
            yield f"{old['name']}: {name} was {_summary(was)}, and is now {_summary(now)}."


def _left_out_sizes(search: dict[str, Any]) -> bool:
    return search["hurried"] or "time limit" in (search.get("gap") or {}).get("reason", "")


def _ran_out_of_time(case: CaseResult) -> bool:
    gaps = [*case["gaps"], *(gap for kernel in case["kernels"] for gap in kernel["gaps"])]
    return any("time limit" in gap["reason"] for gap in gaps)


def _first_failing(result: dict[str, Any] | None) -> float:
    return min((result["first_failing"] or {}).values(), default=float("inf")) if result else float("inf")


def _summary(result: dict[str, Any] | None) -> str:
    if result is None:
        return "not launched"
    return result["verdict"] + "".join(
        f" from {name}={size:,}" for name, size in (result["first_failing"] or {}).items()
    )


def _run(job: Job) -> list[list[str]]:
    """The differences of each case and of each planted fault."""
    entries, found = {entry.name: entry for entry in read_plan(FIELD)}, []
    for old in job.cases:
        entry = entries[old["name"]]
        if old["seconds"] > SECONDS:
            # It then tries fewer sizes. The other cases keep their own limit, so that a slow machine only takes longer.
            entry = replace(entry, options=replace(entry.options, timeout=SECONDS))
        (new,) = run_survey([entry], fresh=True)["cases"]
        remark = new["error"] or ("It ran out of time, so only its faults count." if _ran_out_of_time(new) else "")
        print(f"{entry.name}: {_summary(new)}, in {new['seconds']:.0f} s. {remark}", flush=True)
        found.append(list(differences(old, new)))
    rows = {planted.describe(row): row for row in stored.load("survey_planted")["rows"]}
    for row in planted.plant(entries, job.places):
        name = planted.describe(row)
        was, now = (f"{it['verdict']} (untouched, {it['untouched']})" for it in (rows[name], row))
        print(f"{name}: {now}", flush=True)
        found.append([] if was == now else [f"{name} was {was}, and is now {now}."])
    return found


def _main(number: str) -> None:
    parts = divide(stored.load("survey")["cases"], tomllib.loads(planted.PLACES.read_text(encoding="utf-8"))["places"])
    part = int(number) % len(parts)
    print(f"Part {part} of the field survey's parts 0 to {len(parts) - 1}.", flush=True)
    # Planting changes `sys.path`, so threads would not do.
    with ProcessPoolExecutor(_N_CORES) as pool:
        results = [changes for job in pool.map(_run, parts[part]) for changes in job]
    for change in itertools.chain(*results):
        print(change)
    n_changed = sum(map(bool, results))
    print(f"survey: {len(results) - n_changed} passed, {n_changed} failed")
    if n_changed:
        sys.exit("If these changes are right, store the results again, as docs/survey.md says.")


if __name__ == "__main__":
    _main(*sys.argv[1:])
