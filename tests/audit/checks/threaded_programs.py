"""Random PTX kernels with shared memory, barriers and copies, and an oracle that steps through every thread.

python -m tests.audit.checks.threaded_programs FIRST_SEED COUNT
"""

import itertools
import random
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from kernellib.audit.checks.run import analyse
from kernellib.audit.model.verdict import CHECKS
from tests.audit.analysis.launching import ptx_launch, tensor

N_THREADS, N_WORDS = 64, 512
KINDS = ("race", "barrier", "shared-bounds")
_OPERATIONS = {
    "add": lambda a, b: a + b,
    "mul.lo": lambda a, b: a * b,
    "xor": lambda a, b: a ^ b,
    "rem": lambda a, b: a % b,
    "div": lambda a, b: a // b,
}


@dataclass
class Program:
    """A statement is `(kind, condition, details...)`. An expression is a number, a name or `(operation, a, b)`."""

    n_blocks: int
    body: list


def _index(random_, names, space):
    own = random_.choice(
        [
            *["thread"] * 6,
            ("xor", "thread", random_.choice([1, 32])),
            ("rem", ("add", "thread", 1), N_THREADS),
            ("div", "thread", random_.choice([2, 32])),
            ("mul.lo", "thread", 2),
        ]
    )
    for name in names:
        if random_.random() < 0.5:
            step = random_.choice([name, ("rem", name, 2), ("rem", ("add", name, 1), 2)])
            own = ("add", own, ("mul.lo", step, random_.choice([64, 64, 128, 63])))
    if space == "global":
        return ("add", own, ("mul.lo", "block", random_.choice([2048] * 6 + [64, 0])))
    return ("add", own, random_.choice([0] * 12 + [64] * 4 + [128, 128, 450]))


def _condition(random_, names):
    lefts = ["thread", ("add", "thread", ("mul.lo", "block", 64)), "block", *names]
    return (random_.choice(lefts), random_.choice([1, 2, 32, 100])) if random_.random() < 0.25 else None


def _statements(random_, names, has_copies):
    body = []
    for _ in range(random_.randint(1, 4)):
        kind = random_.choice(["load", "load", "store", "store", "atomic", "loop"] + ["copy"] * 2 * has_copies)
        if kind == "loop" and len(names) < 2:
            name = f"i{len(names)}"
            body.append(("loop", None, name, random_.randint(1, 3), _statements(random_, [*names, name], has_copies)))
        elif kind != "loop":
            space = "shared" if kind == "copy" else random_.choice(["shared", "shared", "global"])
            body.append((kind, _condition(random_, names), space, _index(random_, names, space)))
        if kind == "copy":
            body += [("commit", None), ("wait", None, random_.choice([0, 0, 1]))][: random_.choice([1, 2, 2, 2])]
        if (pick := random_.random()) < 0.6:
            body.append(("barrier", _condition(random_, names) if pick < 0.2 else None))
        elif pick < 0.75:
            body.append(("warp", None))
    return body


def generate(seed):
    random_ = random.Random(seed)
    return Program(random_.randint(1, 3), _statements(random_, [], has_copies=seed % 3 == 0))


class _Writer:
    """Every store has a value of its own, and every loaded value is used."""

    def __init__(self):
        self.lines, self._numbers = [], itertools.count()

    def value(self, expr):
        if not isinstance(expr, tuple):
            return f"%{expr}" if isinstance(expr, str) else str(expr)
        operands, result = [self.value(it) for it in expr[1:]], f"%r{next(self._numbers)}"
        self.lines.append(f"{expr[0]}.{'b32' if expr[0] == 'xor' else 'u32'} {result}, {', '.join(operands)};")
        return result

    def address(self, space, index):
        words, result = self.value(index), f"%a{next(self._numbers)}"
        self.lines.append(f"mad.wide.u32 {result}, {words}, 4, %{space};")
        return result

    def write(self, body, names=()):
        for kind, condition, *details in body:
            number, guard = next(self._numbers), ""
            if condition is not None:
                self.lines.append(f"setp.lt.u32 %p{number}, {self.value(condition[0])}, {condition[1]};")
                guard = f"@%p{number} "
            if kind == "loop":
                name, count, inner = details
                self.lines += [f"mov.u32 %{name}, 0;", f"L{number}:"]
                self.write(inner, (*names, name))
                self.lines += [f"add.u32 %{name}, %{name}, 1;", f"setp.lt.u32 %p{number}, %{name}, {count};"]
                self.lines.append(f"@%p{number} bra L{number};")
            elif kind in ("load", "store", "atomic", "copy"):
                self._access(kind, guard, number, names, *details)
            else:
                fixed = {"barrier": "bar.sync 0", "warp": "bar.warp.sync -1", "commit": "cp.async.commit_group"}
                self.lines.append(f"{guard}{fixed.get(kind) or f'cp.async.wait_group {details[0]}'};")

    def _access(self, kind, guard, number, names, space, index):
        address = self.address(space, index)
        if kind == "load":
            self.lines.append(f"{guard}ld.{space}.u32 %r{number}, [{address}];")
            self.lines.append(f"{guard}st.global.u32 [%own], %r{number};")
        elif kind == "store":
            unique = ("add", ("add", "thread", ("mul.lo", "block", 64)), 1000 * number)
            self.lines.append(f"{guard}st.{space}.u32 [{address}], {self.value(unique)};")
        elif kind == "atomic":
            self.lines.append(f"{guard}red.{space}.add.u32 [{address}], 1;")
        else:
            self.lines.append(f"{guard}cp.async.ca.shared.global [{address}], [%source], 4;")


def launch_of(program):
    writer = _Writer()
    writer.write(program.body)
    lines = [f".loc 1 {number} 0\n{line}" for number, line in enumerate(writer.lines, 1)]
    text = "\n".join(lines)
    ptx = f""".version 8.6
.target sm_90
.address_size 64
.file 1 "generated.ptx"
.shared .align 16 .b8 words[{4 * N_WORDS}];
.visible .entry generated(.param .u64 data, .param .u64 out, .param .u64 source) {{
.reg .u32 %thread, %block, %i0, %i1, %flat, %r<999>;
.reg .u64 %global, %shared, %own, %source, %a<999>;
.reg .pred %p<999>;
ld.param.u64 %global, [data];
ld.param.u64 %own, [out];
ld.param.u64 %source, [source];
mov.u64 %shared, words;
mov.u32 %thread, %tid.x;
mov.u32 %block, %ctaid.x;
mad.lo.u32 %flat, %block, {N_THREADS}, %thread;
mad.wide.u32 %own, %flat, 4, %own;
{text}
st.global.u32 [%own], 0;
ret;
}}"""
    return ptx_launch(ptx, program.n_blocks, N_THREADS, data=tensor(8192), out=tensor(256), source=tensor(4))


@dataclass
class _Event:
    """The times count barriers for the block, barriers for the warp, and the thread's own steps."""

    kind: str
    block: int
    thread: int
    starts: tuple
    ends: tuple | None


@dataclass
class _Thread:
    values: dict
    events: dict
    times: list = field(default_factory=lambda: [0, 0, 0])
    barriers: list = field(default_factory=list)
    groups: list = field(default_factory=lambda: [[]])

    def evaluate(self, expr):
        if isinstance(expr, tuple):
            return _OPERATIONS[expr[0]](*map(self.evaluate, expr[1:]))
        return self.values.get(expr, expr)

    def run(self, body):
        for statement in body:
            kind, condition, *details = statement
            self.times[2] += 1
            runs = condition is None or self.evaluate(condition[0]) < condition[1]
            if kind == "barrier":
                self.barriers.append(runs)
            if runs:
                self._step(kind, details)

    def _step(self, kind, details):
        if kind == "loop":
            for self.values[details[0]] in range(details[1]):  # noqa: B020
                self.run(details[2])
        elif kind in ("barrier", "warp"):
            self.times[kind == "warp"] += 1
        elif kind == "commit":
            self.groups.append([])
        elif kind == "wait":
            for event in itertools.chain(*self.groups[: -1 - details[0]]):
                event.ends = event.ends or tuple(self.times)
        else:
            block, now = self.values["block"], tuple(self.times)
            event = _Event(kind, block, self.values["thread"], now, None if kind == "copy" else now)
            self.groups[-1] += [event] * (kind == "copy")
            self.events[details[0], block * (details[0] == "shared"), self.evaluate(details[1])].append(event)


def _finishes_before(first, second):
    if first.block != second.block or first.ends is None:
        return False
    applies = (True, first.thread // 32 == second.thread // 32, first.thread == second.thread)
    return any(holds and end < start for holds, end, start in zip(applies, first.ends, second.starts, strict=True))


def expected_faults(program, spaces=("shared", "global")):
    """With a barrier that only some threads reach, nothing else is defined. Only races in `spaces` count."""
    events, found = defaultdict(list), set()
    for block in range(program.n_blocks):
        threads = [_Thread({"block": block, "thread": thread}, events) for thread in range(N_THREADS)]
        for thread in threads:
            thread.run(program.body)
        if any(thread.barriers != threads[0].barriers for thread in threads):
            return {"barrier"}
    for (space, _, word), listed in events.items():
        if space == "shared" and word >= N_WORDS:
            found.add("shared-bounds")
        for first, second in itertools.combinations(listed if space in spaces else (), 2):
            is_harmless = first.kind == second.kind and first.kind in ("load", "atomic")
            if not (is_harmless or _finishes_before(first, second) or _finishes_before(second, first)):
                found.add("race")
                break
    return found


def compare(seed):
    """For each check, what brute force says and what the auditor says."""
    program = generate(seed)
    expected, skip = expected_faults(program), [check for check in CHECKS if check == "uninitialised"]
    checks = analyse(launch_of(program), time.monotonic() + 120, skip=skip).checks
    kinds = ("barrier",) if "barrier" in expected else KINDS
    return {kind: ("fault" if kind in expected else "proved", checks[kind]) for kind in kinds}


if __name__ == "__main__":
    tally = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        for kind, (expected, found) in compare(seed).items():
            tally[kind, expected, found] += 1
            if expected != found:
                print(f"Seed {seed}: {kind} should be {expected}, and is {found}.", flush=True)
    for (kind, expected, found), count in sorted(tally.items()):
        print(f"{kind}: {count} that should be {expected} are {found}")
