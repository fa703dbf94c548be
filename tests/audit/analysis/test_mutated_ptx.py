"""Damaged PTX gives a result or a `PtxError`, and nothing else.

For a long campaign: python -m tests.audit.analysis.test_mutated_ptx FIRST_SEED N_MUTANTS
"""

import collections
import dataclasses
import functools
import random
import re
import sys
import time
import traceback

from kernellib.audit.checks.run import analyse
from kernellib.audit.ptx import PtxError
from tests.audit.analysis.execution import test_data_flow, test_loops
from tests.audit.analysis.instruction_set import instruction_launch
from tests.audit.analysis.launching import launch, ranged, tensor
from tests.audit.checks import test_global_bounds

_TOKEN = re.compile(r"[%$]?\w+|\S")
_ODD_TOKENS = [
    *'{}[](),;:!|@-."\0é',
    "0",
    "-1",
    "1e999",
    "0x",
    "9" * 5000,
    "b0",
    "b4096",
    "s16x0",
    "pred",
    "/*",
    "%r1<",
]


@functools.cache
def _originals():
    """Between them: loops, pipelines, shared memory, shuffles, atomics, calls and every integer instruction."""
    launches = [
        test_loops.attend(ranged(1024, 0, 99), ranged(8, 0, 2048), 100, stages=3),
        launch(test_loops.linked_list, 4, tensor(1000), ranged(1000, -1, 999)),
        launch(test_data_flow.combine, 1, tensor(999), ranged(128, 0, 7, "int64"), MODE="max", num_warps=2),
        launch(test_data_flow.append, 8, tensor(8), ranged(1, 0, 0)),
        launch(test_global_bounds.through_call, 10, tensor(10)),
        *(instruction_launch(seed)[0] for seed in range(3)),
    ]
    return [dataclasses.replace(each, ptx=re.sub(r"//.*|\.section[^}]*}", "", each.ptx)) for each in launches]


def _mutated(text, rng):
    tokens, lines = list(_TOKEN.finditer(text)), text.splitlines(keepends=True)
    token, line = rng.choice(tokens), rng.randrange(len(lines))
    before, after = text[: token.start()], text[token.end() :]
    alike = [other[0] for other in tokens if other[0][0] == token[0][0] or (other[0] + token[0]).isdigit()]
    match rng.choices(range(7), (3, 8, 3, 1, 2, 2, 0.2))[0]:
        case 0:
            return before + rng.choice(tokens)[0] + after
        case 1:
            return before + rng.choice(alike) + after
        case 2:
            return before + rng.choice(_ODD_TOKENS) + after
        case 3:
            return before + after
        case 4:
            return "".join(lines[:line] + lines[line + 1 :])
        case 5:
            return "".join([*lines[:line], rng.choice(lines), *lines[line:]])
    return before + " "


def analyse_mutant(seed):
    rng = random.Random(seed)
    original = rng.choice(_originals())
    text = original.ptx
    for _ in range(rng.choice([1, 1, 2, 4])):
        text = _mutated(text + " ;", rng).removesuffix(" ;")
    try:
        return analyse(dataclasses.replace(original, ptx=text), time.monotonic() + 1, quick=True).verdict
    except PtxError:
        return "malformed"


def test_mutants_give_a_result_or_a_clear_error():
    outcomes = collections.Counter(map(analyse_mutant, range(400)))
    assert outcomes.keys() == {"clean", "fault", "undecided", "malformed"}


if __name__ == "__main__":
    first_seed, n_mutants = map(int, sys.argv[1:])
    counts = collections.Counter()
    for seed in range(first_seed, first_seed + n_mutants):
        start = time.monotonic()
        try:
            outcome = analyse_mutant(seed)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            outcome = f"{type(error).__name__} at {place.filename}:{place.lineno}"
            if outcome not in counts:
                print(f"seed {seed}: {outcome}: {str(error)[:80]}", flush=True)
        if time.monotonic() - start > 3:
            print(f"seed {seed} overran its deadline", flush=True)
        counts[outcome] += 1
    print(dict(counts))
