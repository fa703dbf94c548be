"""Shows a case's kernel beside its PTX, and what an edit changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernellib.audit import UsageError
from kernellib.audit.model.options import DEFAULT_ARCH, Options
from kernellib.audit.model.records import Launch
from kernellib.audit.model.runs import Run
from kernellib.audit.runner.compiling import compile_cases
from kernellib.viz.explorers.listings import Compiled
from kernellib.viz.explorers.ptx import explore_ptx
from kernellib.viz.fragments import Fragment
from kernellib.workbench._cases import versions_of
from kernellib.workbench._listing import compiled_from
from kernellib.workbench._problems import BrieflyFailing, KernelError, name_of, reported_problem
from kernellib.workbench.edits import Edits


@dataclass(frozen=True, repr=False)
class PtxView(Fragment):
    """`before` is None if there is nothing to compare with."""

    after: Compiled
    before: Compiled | None


def ptx(
    case: Callable[..., Any],
    /,
    *,
    edits: Edits | None = None,
    before: Callable[..., Any] | None = None,
    kernel: str | None = None,
    at: str | None = None,
    arch: str = DEFAULT_ARCH,
    **sizes: Any,
) -> PtxView:
    """Compile a kernel that `case(**sizes)` launches, and show its source beside its PTX. No GPU is needed.

    With `edits`, it is compared with the unedited kernel, and with `before`, with the kernel of that other case.
    `kernel` picks a launch by name; the default is the first that changed. `at` is text of the line to open at.
    """
    if ranges := [name for name, size in sizes.items() if isinstance(size, range)]:
        raise UsageError(f"{ranges[0]} is a range. A kernel is compiled for one size.")
    versions = versions_of(case, edits, sizes)
    cases = [versions.edited, *([before] if before else [versions.unedited] if versions.is_changed else [])]
    runs = compile_cases(list(map(BrieflyFailing, cases)), Options(arch), sizes)
    launches = [_launches(run, name_of(each)) for run, each in zip(runs, cases, strict=False)]
    chosen = _choose(launches[0], launches[1] if len(launches) > 1 else [], kernel, versions.edited_names)
    after = compiled_from(chosen[0], arch)
    earlier = compiled_from(chosen[1], arch) if chosen[1] else None
    others = [name for name in dict.fromkeys(each.kernel for each in launches[0]) if name != after.kernel]
    view = explore_ptx(after, earlier, at, others)
    return PtxView(view.html, view.summary, after, earlier)


def _launches(run: Run, case: str) -> list[Launch]:
    if run.ending.error is not None:
        raise KernelError(str(reported_problem(run.ending.error)))
    launches = [each.launch for each in run.launches if each.launch is not None]
    if not launches:
        reason = run.ending.gaps[0].reason if run.ending.gaps else 'Its tensors must have device="cuda".'
        raise UsageError(f"{case} launches no kernel. {reason}")
    return launches


def _choose(
    after: list[Launch], before: list[Launch], kernel: str | None, edited: set[str]
) -> tuple[Launch, Launch | None]:
    names = list(dict.fromkeys(each.kernel for each in after))
    kernel = getattr(kernel, "__name__", kernel)
    if kernel is not None and kernel not in names:
        raise UsageError(f"The case launches no kernel named {kernel!r}. It launches: {', '.join(names)}.")
    pairs = []
    for place, launch in enumerate(after):
        namesakes = [each for each in before if each.kernel == launch.kernel]
        turn = sum(each.kernel == launch.kernel for each in after[:place])
        # A kernel that was renamed is compared with the one in its place.
        candidates = namesakes[turn:] or namesakes or before[place:] or before[-1:]
        if kernel in (None, launch.kernel):
            pairs.append((launch, candidates[0] if candidates else None))
    return max(pairs, key=lambda pair: (_differ(*pair), pair[0].kernel in edited))


def _differ(after: Launch, before: Launch | None) -> bool:
    def code(launch: Launch) -> list[str]:
        lines = (line.partition("//")[0].strip() for line in launch.ptx.split("\n"))
        return [line for line in lines if line.endswith(";")]

    return before is not None and (code(after), after.grid) != (code(before), before.grid)
