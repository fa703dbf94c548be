"""Reads a launch's PTX: each instruction with its source lines, and the resources that ptxas allots."""

import ast
import contextlib
import functools
import io
import linecache
import math
import re
import subprocess
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.errors import PTXASError

from kernellib.audit.model.records import Launch, SourceLine
from kernellib.audit.ptx import parse
from kernellib.audit.ptx.syntax import Function, Immediate, Instruction
from kernellib.viz.explorers.listings import Compiled, Row, Statement
from kernellib.workbench._problems import KernelError, is_machinery


def compiled_from(launch: Launch, arch: str) -> Compiled:
    module = parse(launch.ptx)
    entry = module.entry(launch.entry or launch.kernel)
    functions = [entry, *(each for each in module.functions.values() if not each.is_entry)]
    places = {each: _places(each) for function in functions for each in function.instructions}
    rows = _rows(list(places.values()))
    numbers = {SourceLine(row.file, row.line): number for number, row in enumerate(rows)}
    linked = {
        each: tuple(dict.fromkeys(numbers[it] for it in chain if it in numbers)) for each, chain in places.items()
    }
    log, assembler = _assemble(launch.ptx, arch)
    # The log has a part for each kernel of the module.
    part = next((each for each in log.split("Compiling entry function ") if each.startswith(f"'{entry.name}'")), log)

    def figure(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, part)))

    return Compiled(
        kernel=launch.kernel,
        arch=arch,
        grid=launch.grid,
        threads=math.prod(launch.block),
        registers=figure(r"Used (\d+) registers"),
        spill_bytes=figure(r"(\d+) bytes spill stores"),
        shared_bytes=figure(r"(\d+) bytes smem") + launch.shared_bytes,
        assembler=assembler,
        ptx=launch.ptx,
        rows=tuple(rows),
        statements=tuple(each for function in functions for each in _statements(function, launch.ptx, linked)),
    )


def _places(instruction: Instruction) -> list[SourceLine]:
    """Innermost first. A line inside Triton or CuTe DSL counts only where the compiler names no caller."""
    location = instruction.location
    if location is None or not location.exact:
        return []
    chain = [location.source, *location.inlined_at]
    return [each for each in chain if not is_machinery(each.file) or "/kernellib/" in each.file] or chain[:1]


def _rows(chains: Sequence[Sequence[SourceLine]]) -> list[Row]:
    """The whole of each function that gave an instruction: the kernel, and then its helpers by their first use."""
    places = dict.fromkeys(place for chain in chains for place in reversed(chain))
    rows = []
    for file, (name, first, last) in dict.fromkeys((each.file, _function_at(each)) for each in places):
        lines = textwrap.dedent("".join(linecache.getlines(file)[first - 1 : last])).splitlines()
        rows += [Row(name, file, first + number, text) for number, text in enumerate(lines)]
    return rows


def _function_at(place: SourceLine) -> tuple[str, int, int]:
    spans = _functions_in("".join(linecache.getlines(place.file)))
    around = [each for each in spans if each[1] <= place.line <= each[2]]
    # C++ has no such spans here, and is shown whole.
    whole = (Path(place.file).name, 1, len(linecache.getlines(place.file)))
    return around[0] if around else (whole[0], place.line, place.line) if spans else whole


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> list[tuple[str, int, int]]:
    try:
        nodes = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.FunctionDef)]
    except SyntaxError:
        return []
    spans = [
        (each.name, each.decorator_list[0].lineno if each.decorator_list else each.lineno, each.end_lineno or 0)
        for each in nodes
    ]
    # A kernel that is defined inside its case is shown without the case.
    decorated = [span for span, each in zip(spans, nodes, strict=True) if each.decorator_list]
    return decorated + spans


def _statements(function: Function, ptx: str, linked: dict[Instruction, tuple[int, ...]]) -> Iterator[Statement]:
    lines = [line.partition("//")[0] for line in ptx.split("\n")]
    labels = [(place, name.partition("#")[0]) for name, place in function.labels.items()]
    if not function.is_entry:
        labels.append((0, function.name))
    # Most labels only serve the debugging information.
    labels = [(place, name) for place, name in labels if not name.startswith(("$L__tmp", "$L__func"))]
    earlier: Counter[tuple[int, str]] = Counter()
    for place, each in enumerate(function.instructions):
        yield from (Statement(f"{name}:", is_label=True) for at, name in labels if at == place)
        # Inline assembly may put several instructions on a line, or one on several.
        pattern = rf"(?:@\s*!?[%\w$]+\s+)?(?<![\w.]){re.escape(each.mnemonic)}(?![\w.])[^;]*;"
        texts = (
            re.findall(pattern, " ".join(lines[each.ptx_line - 1 : each.ptx_line + 40]))
            if _is_crowded(lines[each.ptx_line - 1])
            else []
        )
        number = earlier[each.ptx_line, each.mnemonic]
        earlier[each.ptx_line, each.mnemonic] += 1
        text = texts[number] if number < len(texts) else lines[each.ptx_line - 1]
        yield Statement(" ".join(text.split()), linked[each], False, *_global_access(each))


def _is_crowded(line: str) -> bool:
    return line.count(";") != 1


def _global_access(instruction: Instruction) -> tuple[str | None, int]:
    modifiers, spaces = instruction.modifiers, instruction.spaces
    if instruction.opcode in ("ld", "ldu", "st") and spaces in (("global",), ()):
        count = next((int(each[1:]) for each in modifiers if each in ("v2", "v4", "v8")), 1)
        return "store" if instruction.opcode == "st" else "load", count * instruction.types[-1].bits // 8
    if instruction.opcode == "cp" and "global" in spaces and len(spaces) == 2:
        size = instruction.operands[2] if "bulk" not in modifiers else None
        return "store" if spaces[0] == "global" else "load", size.value if isinstance(size, Immediate) else 0
    return None, 0


@functools.lru_cache(maxsize=32)
def _assemble(ptx: str, arch: str) -> tuple[str, str]:
    """What ptxas prints, and whose ptxas it is. Triton's PTX goes through Triton's own command line."""
    capability = int(arch.removeprefix("sm_"))
    if "NVPTX Back-End" in ptx[:200]:
        backend = CUDABackend(GPUTarget("cuda", capability, 32))
        with knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
            knobs.nvidia.dump_ptxas_log = True
            try:
                backend.make_cubin(ptx, {}, backend.parse_options({"enable_fp_fusion": True}), capability)
            except PTXASError as error:
                raise KernelError(str(error)) from None
        return log.getvalue(), "Triton's own ptxas"
    # The newer of the two that Triton ships reads the PTX of other compilers.
    ptxas, target = knobs.nvidia.ptxas_blackwell, re.findall(r"\.target\s+(\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise KernelError(f"ptxas {ptxas.version}, which Triton ships, refuses this PTX: {done.stderr.strip()}")
    return done.stderr, f"ptxas {ptxas.version}, which may allot differently from this compiler's own"
