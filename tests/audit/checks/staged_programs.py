"""Random pipelines in PTX, most with a mistake or two, and an oracle that tries every interleaving of their threads.

python -m tests.audit.checks.staged_programs FIRST_SEED COUNT
"""

import itertools
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace

from kernellib.audit.checks.run import analyse
from tests.audit.analysis.launching import ptx_launch, tensor

CELL_BYTES, CELLS = 16, 2
FULL, EMPTY = 0, 1
MOST_STATES = 5000


@dataclass(frozen=True)
class Statement:
    """It works on stage `(i + shift) % stages`, in the iterations `i` from `first` up to `end`."""

    kind: str
    # A barrier's side, or a cell of the stage. None is the actor's own cell.
    which: int | None = None
    # A wait's parity in the first lap, or a number of cells.
    number: int = 0
    shift: int = 0
    first: int = 0
    end: int = 99


@dataclass
class Program:
    """An actor is a thread or, where there are named barriers, a warp whose first lane makes the accesses."""

    stages: int
    iterations: int
    counts: list
    # The producers' and the consumers' number, and their statements.
    sizes: tuple
    bodies: list
    by_warp: bool

    def steps(self, actor):
        role = int(actor >= self.sizes[0])
        own = actor - role * self.sizes[0]
        for i, it in itertools.product(range(self.iterations), self.bodies[role]):
            if it.first <= i < it.end:
                number = (i // self.stages + it.number) % 2 if it.kind == "wait" else it.number
                yield it.kind, (i + it.shift) % self.stages, own if it.which is None else it.which, number


def generate(seed):
    random_ = random.Random(seed)
    stages, sizes = random_.randint(1, 3), (random_.randint(1, 2), random_.randint(1, 2))
    style = random_.choice(["bulk", "bulk", "bare", "plain", "copy", "held", "named"])
    fill = {
        "bulk": [Statement("arrive", FULL, 1), Statement("bulk")],
        "bare": [Statement("expect", FULL, 1), Statement("bulk"), Statement("arrive", FULL)],
        "plain": [Statement("store"), Statement("arrive", FULL)],
        "copy": [Statement("copy"), Statement("noinc", FULL)],
        "held": [Statement("copy"), Statement("hold", FULL), Statement("arrive", FULL)],
    }
    loads = [Statement("load", cell) for cell in range(sizes[0])]
    iterations = random_.randint(1, 2 * stages + 2 + 6 * (sizes == (1, 1)))
    if style == "named":
        counts = [sum(sizes)] * 2
        producer = [Statement("sync", EMPTY, first=stages), Statement("store"), Statement("pass", FULL)]
        consumer = [Statement("sync", FULL), *loads, Statement("pass", EMPTY)]
    else:
        counts = list(sizes)
        producer = [Statement("wait", EMPTY, 1), *fill[style]]
        consumer = [Statement("wait", FULL), *loads, Statement("arrive", EMPTY)]
    program = Program(stages, iterations, counts, sizes, [producer, consumer], style == "named")
    for _ in range((0, 1, 1, 2)[seed % 4]):
        _change(random_, program)
    return program


def _change(random_, program):
    body = random_.choice([it for it in program.bodies if it])
    at = random_.randrange(len(body))
    match random_.choice(["drop", "swap", "repeat", "shift", "number", "first", "end", "count"]):
        case "drop":
            del body[at]
        case "swap":
            body[at - 1], body[at] = body[at], body[at - 1]
        case "repeat":
            body.insert(at, body[at])
        case "shift":
            body[at] = replace(body[at], shift=1)
        case "number":
            body[at] = replace(body[at], number=random_.choice([it for it in range(3) if it != body[at].number]))
        case "first":
            body[at] = replace(body[at], first=random_.randint(1, program.iterations))
        case "end":
            body[at] = replace(body[at], end=random_.randrange(program.iterations))
        case _:
            side = random_.randrange(2)
            count = max(program.counts[side] + random_.choice([-1, 1]), 1)
            program.counts[side] = min(count, sum(program.sizes)) if program.by_warp else count


def _lines(program, it, label):
    cell = "%own" if it.which is None else it.which
    yield f"setp.lt.u32 %p, %i, {it.first}; @%p bra {label}; setp.ge.u32 %p, %i, {it.end}; @%p bra {label};"
    yield f"add.u32 %stage, %i, {it.shift}; rem.u32 %stage, %stage, {program.stages};"
    yield f"mad.lo.u32 %at, %stage, {CELLS}, {cell}; mad.lo.u32 %cell, %at, {CELL_BYTES}, %ring;"
    yield f"mad.lo.u32 %number, %stage, 2, {FULL if it.kind == 'bulk' else cell}; mad.lo.u32 %bar, %number, 8, %bars;"
    nbytes, threads = it.number * CELL_BYTES, 32 * program.counts[it.which == EMPTY]
    yield {
        "wait": f"div.u32 %lap, %i, {program.stages}; add.u32 %lap, %lap, {it.number}; and.b32 %lap, %lap, 1;\n"
        f"{label}_again: mbarrier.try_wait.parity.shared.b64 %p, [%bar], %lap; @!%p bra {label}_again;",
        "arrive": f"mbarrier.arrive.expect_tx.shared.b64 _, [%bar], {nbytes};",
        "expect": f"mbarrier.expect_tx.shared.b64 [%bar], {nbytes};",
        "bulk": "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%cell], [%source], 16, [%bar];",
        "copy": "cp.async.cg.shared.global [%cell], [%source], 16;",
        "noinc": "cp.async.mbarrier.arrive.noinc.shared.b64 [%bar];",
        "hold": "cp.async.mbarrier.arrive.shared.b64 [%bar];",
        "store": "mad.lo.u32 %value, %i, 1000, %thread; @%leads st.shared.u32 [%cell], %value;",
        "load": f"@%leads ld.shared.u32 %{label}_value, [%cell]; @%leads st.global.u32 [%out], %{label}_value;",
        "sync": f"add.u32 %number, %number, 1; bar.sync %number, {threads};",
        "pass": f"add.u32 %number, %number, 1; bar.arrive %number, {threads};",
    }[it.kind]
    yield f"{label}:"


def launch_of(program):
    width, lines, labels = 32 if program.by_warp else 1, [], []
    for number in range(2 * program.stages):
        lines.append(f"@%p mbarrier.init.shared.b64 [%bars+{8 * number}], {program.counts[number % 2]};")
    lines += ["bar.sync 0;", f"setp.ge.u32 %p, %actor, {program.sizes[0]};", "@%p bra ROLE1;"]
    for role, body in enumerate(program.bodies):
        lines += [f"ROLE{role}: sub.u32 %own, %actor, {role * program.sizes[0]}; mov.u32 %i, 0;", f"LOOP{role}:"]
        for at, statement in enumerate(body):
            labels.append(f"S{role}_{at}")
            lines += _lines(program, statement, labels[-1])
        lines.append(f"add.u32 %i, %i, 1; setp.lt.u32 %p, %i, {program.iterations}; @%p bra LOOP{role}; ret;")
    text = "\n".join(f".loc 1 {number} 0\n{line}" for number, line in enumerate(lines, 1))
    ptx = f""".version 8.6
.target sm_90
.address_size 64
.file 1 "generated.ptx"
.shared .align 16 .b8 ring[{program.stages * CELLS * CELL_BYTES}];
.shared .align 8 .b8 bars[{16 * program.stages}];
.visible .entry generated(.param .u64 out, .param .u64 source) {{
.reg .u32 %thread, %actor, %own, %i, %stage, %at, %cell, %number, %bar, %lap, %value, %ring, %bars;
.reg .u32 %none{"".join(f", %{it}_value" for it in labels)};
.reg .u64 %out, %source;
.reg .pred %p, %leads;
ld.param.u64 %out, [out];
ld.param.u64 %source, [source];
mov.u32 %ring, ring;
mov.u32 %bars, bars;
mov.u32 %thread, %tid.x;
mad.wide.u32 %out, %thread, 4, %out;
div.u32 %actor, %thread, {width};
rem.u32 %own, %thread, {width};
setp.eq.u32 %leads, %own, 0;
setp.eq.u32 %p, %thread, 0;
{text}
}}"""
    out = tensor(128, contents=bytes(512))
    return ptx_launch(ptx, 1, width * sum(program.sizes), out=out, source=tensor(4))


class _State:
    """A barrier is `[parity, pending arrivals, pending cells, waiting actors]`.

    What is in flight is `(kind, actor, barrier, cell)`. An actor's arrival after copies follows its earlier copies.
    """

    def __init__(self, program, frozen):
        self.program, self.at = program, list(frozen[0])
        self.barriers, self.flights, self.written = list(map(list, frozen[1])), list(frozen[2]), frozen[3]

    def frozen(self):
        flights = tuple(sorted(self.flights, key=lambda it: it[1]))
        return tuple(self.at), tuple(map(tuple, self.barriers)), flights, self.written

    def count(self, number, arrivals, cells):
        """False where PTX leaves the result undefined."""
        barrier = self.barriers[number]
        barrier[1:3] = barrier[1] - arrivals, barrier[2] + cells
        if barrier[1] == barrier[2] == 0:
            for actor in barrier[3]:
                self.at[actor] += 1
            barrier[:] = 1 - barrier[0], self.program.counts[number % 2], 0, ()
        return barrier[1] >= 0

    def take(self, actor, kind, stage, which, number):
        barrier, cell = 2 * stage + (FULL if kind == "bulk" else which), (stage, which)
        if kind == "sync":
            self.barriers[barrier][3] = tuple(sorted((*self.barriers[barrier][3], actor)))
        else:
            self.at[actor] += 1
        if kind in ("store", "copy", "bulk"):
            self.written |= {cell}
        if kind in ("copy", "bulk", "noinc", "hold"):
            self.flights.append((kind, actor, barrier, cell if kind in ("copy", "bulk") else None))
        arrivals = {"arrive": 1, "sync": 1, "pass": 1, "expect": 0, "hold": -1}.get(kind)
        return arrivals is None or self.count(barrier, arrivals, number * (kind in ("arrive", "expect")))

    def land(self, place):
        kind, _, barrier, _ = self.flights.pop(place)
        return kind == "copy" or self.count(barrier, int(kind != "bulk"), -(kind == "bulk"))


def possible_faults(program):
    """Two accesses race if there is a moment at which either could come next. A copy lasts until it lands.

    None if there are too many states, as when threads run ahead without waiting.
    """
    traces = [list(program.steps(actor)) for actor in range(sum(program.sizes))]
    barriers = tuple((0, program.counts[number % 2], 0, ()) for number in range(2 * program.stages))
    pending = [((0,) * len(traces), barriers, (), frozenset())]
    seen, found = set(pending), set()
    while pending:
        if len(seen) > MOST_STATES:
            return None
        state = _State(program, frozen := pending.pop())
        waiting = {actor for barrier in state.barriers for actor in barrier[3]}
        steps = [(a, *traces[a][at]) for a, at in enumerate(state.at) if at < len(traces[a]) and a not in waiting]
        steps = [it for it in steps if it[1] != "wait" or state.barriers[2 * it[2] + it[3]][0] != it[4]]
        reads = [it[2:4] for it in steps if it[1] == "load"]
        writes = [it[2:4] for it in steps if it[1] in ("store", "copy", "bulk")]
        writes += [it[3] for it in state.flights if it[3]]
        found |= {"race"} if len(set(writes)) < len(writes) or set(writes) & set(reads) else set()
        found |= {"uninitialised"} if set(reads) - state.written else set()
        moves = [(_State.take, step) for step in steps]
        for place, (kind, actor, *_) in enumerate(state.flights):
            if kind in ("copy", "bulk") or ("copy", actor) not in [it[:2] for it in state.flights[:place]]:
                moves.append((_State.land, (place,)))
        followers = []
        if not moves and state.at != list(map(len, traces)):
            found.add("barrier")
        for move, arguments in moves:
            state = _State(program, frozen)
            if move(state, *arguments):
                followers.append(state.frozen())
            else:
                found |= {"barrier", "race"}
        pending += set(followers) - seen
        seen.update(followers)
    return found


def compare(seed):
    """The faults that some interleaving has, the auditor's verdict, and its faults."""
    program = generate(seed)
    result = analyse(launch_of(program), time.monotonic() + 120)
    return possible_faults(program), result.verdict, {it.kind for it in result.faults}


if __name__ == "__main__":
    tally = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        possible, verdict, faults = compare(seed)
        if possible is None:
            tally["too large", verdict] += 1
            continue
        tally["faulty" if possible else "right", verdict] += 1
        if not faults <= possible or (possible and verdict == "clean"):
            print(
                f"Seed {seed}: {sorted(possible)} are possible, but it is {verdict} with {sorted(faults)}.", flush=True
            )
    for (truth, verdict), count in sorted(tally.items()):
        print(f"{count} that are {truth} are {verdict}")
