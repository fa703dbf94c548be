"""Three ways to run Triton launches in the interpreter: in full, one program step by step, or for their accesses."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kernellib.ops._launch.interpreter import one_at_a_time
from kernellib.stepping._host import Host
from kernellib.stepping._launch import Index, Launch
from kernellib.stepping._program import Program
from kernellib.stepping._recorder import Recorder
from kernellib.stepping.access import Access, LaunchAccesses
from kernellib.stepping.errors import SteppingError
from kernellib.stepping.recording import Recording

Case = Callable[..., object]
# A kernel or its name, either with the number of its launch among that kernel's, or a launch's number among all.
KernelChoice = Any
Result = TypeVar("Result")

MAX_FAULTS = 100
# Unless told which, `accesses` runs programs until it has reached one of these.
DEFAULT_PROGRAMS, MAX_LANES = 1024, 20_000_000

_intercepting = ContextVar("kernellib_intercepting", default=False)


@dataclass
class Run:
    """What has happened so far in an `interpreted` block."""

    # Each launch's kernel and grid.
    launches: list[tuple[str, Index]] = field(default_factory=list)
    # The first hundred accesses in which a lane that is not masked wrapped or left its tensor.
    faults: list[Access] = field(default_factory=list)

    def _run_in_full(self, launch: Launch) -> None:
        self.launches.append((launch.name, launch.grid))
        for _ in launch.run(Program(launch.name, self.faults.append)):
            del self.faults[MAX_FAULTS:]


@contextmanager
def interpreted() -> Iterator[Run]:
    """Run every Triton launch in the block in the interpreter, where `device="cuda"` means the CPU.

    The functions of `kernellib.ops` use their Triton kernels, tiled as for an H200. A lane that leaves its tensor is
    not executed, and its access is added to the `faults` of the `Run` that the block is given.
    """
    run = Run()
    with _intercepted(run._run_in_full, Host(undoes=False)):
        yield run


def record(case: Case, /, kernel: KernelChoice = None, program: int | Sequence[int] = 0, **sizes: Any) -> Recording:
    """Call `case(**sizes)`, and record one program of one of its launches, statement by statement.

    Args:
        case: A function that makes its tensors and launches its kernels, as it would on a GPU.
        kernel: The launch to record: a kernel or its name, `(name, n)` for that kernel's launch number `n`, or a
            number among all the launches. The default is the first. Earlier launches run in full, and later ones not.
        program: The program's index in the grid, as a tuple or as a number that counts along the first axis fastest.
    """

    def record_program(launch: Launch, run: Run) -> Recording:
        recorder = Recorder(launch.name)
        (index,) = launch.run(recorder, [program])
        return Recording(launch.name, launch.grid, index, launch.tensors, recorder.steps(), tuple(run.faults))

    return _at_launch(case, sizes, kernel, record_program)


def accesses(
    case: Case, /, kernel: KernelChoice = None, programs: int | Iterable[Any] | None = None, **sizes: Any
) -> LaunchAccesses:
    """The loads, stores and atomics of many programs of one launch, which is chosen as for `record`.

    `programs` lists their indices, or says how many to run from the first on. By default it is as many as fit in
    1,024 programs and 20 million lanes.
    """

    def collect(launch: Launch, run: Run) -> LaunchAccesses:
        if programs is None or isinstance(programs, int):
            chosen: Sequence[Any] = range(min(launch.n_programs, DEFAULT_PROGRAMS if programs is None else programs))
        else:
            chosen = programs if isinstance(programs, range) else list(programs)
        found: list[Access] = []
        finished: list[tuple[int, int, int]] = []
        n_lanes = 0

        def keep(access: Access) -> None:
            nonlocal n_lanes
            found.append(access)
            n_lanes += access.codes.size
            if n_lanes > 2 * MAX_LANES:
                raise SteppingError(
                    f"The first {len(finished) + 1:,} programs of {launch.name} have more than {2 * MAX_LANES:,} "
                    "lanes, which is too many to keep. Choose fewer programs or smaller sizes."
                )

        with closing(launch.run(Program(launch.name, keep, keeps_accesses=True), chosen)) as indices:
            for index in indices:
                finished.append(index)
                if programs is None and n_lanes > MAX_LANES:
                    break
        return LaunchAccesses(launch.name, launch.grid, tuple(finished), launch.tensors, tuple(found))

    return _at_launch(case, sizes, kernel, collect)


class _Reached(BaseException):
    """Ends the case at the chosen launch, past any `except Exception`. The rest would see unfinished outputs."""


def _at_launch(
    case: Case, sizes: dict[str, Any], kernel: KernelChoice, action: Callable[[Launch, Run], Result]
) -> Result:
    _check_call(case, sizes)
    name, number = kernel if isinstance(kernel, tuple) else (None, kernel) if isinstance(kernel, int) else (kernel, 0)
    while hasattr(name, "fn"):
        name = name.fn
    name = getattr(name, "__name__", name)
    run = Run()

    def on_launch(launch: Launch) -> None:
        if name in (None, launch.name) and number == sum(name in (None, each) for each, _ in run.launches):
            raise _Reached(action(launch, run))
        run._run_in_full(launch)

    try:
        with torch.random.fork_rng(devices=[]), _intercepted(on_launch, Host(undoes=True)):
            case(**sizes)
    except _Reached as reached:
        return reached.args[0]
    if not run.launches:
        raise SteppingError("The case launched no Triton kernel. It must call kernel[grid](...), or kernellib.ops.")
    launched = ", ".join(each for each, _ in run.launches[:20]) + ", ..." * (len(run.launches) > 20)
    raise SteppingError(f"The case has no launch {kernel!r}. Counting from 0, it launches: {launched}.")


def _check_call(case: Case, sizes: dict[str, Any]) -> None:
    if hasattr(case, "arg_names") or not callable(case):
        given = "a kernel" if hasattr(case, "arg_names") else f"a {type(case).__name__}"
        raise SteppingError(
            f"A case is a function that makes its tensors and launches a kernel, and this is {given}. "
            "For tensors that you already have, pass lambda: kernel[grid](...)."
        )
    try:
        inspect.signature(case).bind(**sizes)
    except TypeError as error:
        takes = ", ".join(inspect.signature(case).parameters) or "none"
        raise SteppingError(f"The sizes do not fit the case: {error}. It takes: {takes}.") from None


@contextmanager
def _intercepted(on_launch: Callable[[Launch], None], host: Host) -> Iterator[None]:
    def launch(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        if not warmup:
            on_launch(Launch(kernel, grid, arguments, keywords, host))

    with one_at_a_time, ExitStack() as patches:
        patches.callback(_intercepting.reset, _intercepting.set(True))
        for owner in (JITFunction, InterpretedFunction):
            patches.enter_context(patch.object(owner, "run", _in_this_thread(owner.run, launch)))
        untimed = partial(_first_configuration, patches)
        patches.enter_context(patch.object(Autotuner, "run", _in_this_thread(Autotuner.run, untimed)))
        if "torch._dynamo" in sys.modules:
            # A function under `torch.compile` runs as it was written, and launches its kernels itself.
            patches.enter_context(torch.compiler.set_stance("force_eager"))
        patches.enter_context(host.playing())
        yield


def _in_this_thread(real: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: (replacement if _intercepting.get() else real)(*arguments, **keywords)


def _first_configuration(patches: ExitStack, tuner: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Nothing can be timed here. The tuner forgets the choice, so it still tunes on a GPU afterwards."""
    named = dict(zip(tuner.arg_names, arguments, strict=False))
    with patch.object(tuner, "nargs", named, create=True):
        config = (tuner.prune_configs(keywords) if len(tuner.configs) > 1 else tuner.configs)[0]
    patches.enter_context(patch.object(tuner, "best_config", config, create=True))
    if config.pre_hook is not None:
        config.pre_hook(named | keywords | config.all_kwargs())
    tuner.fn.run(*arguments, **keywords, **config.all_kwargs())
