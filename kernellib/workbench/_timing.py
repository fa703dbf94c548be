"""Times the launches of a case on a GPU, without the making of its tensors."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from kernellib.bench import timing
from kernellib.workbench._cases import Case, Versions
from kernellib.workbench._running import noting_calls
from kernellib.workbench.results import Time

_MOST_SETS = 64


def time_versions(versions: Versions, sizes: dict[str, Any]) -> Time | None:
    """None if the case makes no call that can be repeated."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        # The edited kernels must stay in force, and loaded, for as long as a graph holds them.
        with versions.edits.applied() if versions.edits else nullcontext():
            measured = _measure(versions.unedited, sizes)
        unedited = _measure(versions.unedited, sizes) if measured and versions.is_changed else None
    return measured and Time(measured[0], unedited and unedited[0], torch.cuda.get_device_name(), sizes, measured[1])


def _measure(case: Case, sizes: dict[str, Any]) -> tuple[float, bool] | None:
    # The first call compiles, and lets an autotuner make its trial launches.
    case(**sizes)
    before = torch.cuda.memory_allocated()
    if (first := _replay(case, sizes)) is None:
        return None
    wanted = timing.rotation_sets(max(1, torch.cuda.memory_allocated() - before))
    # One set that is larger than the whole rotation needs no second, which might not fit.
    count = 1 if torch.cuda.memory_allocated() - before > timing.ROTATION_BYTES else min(wanted, _MOST_SETS)
    rotation = [first, *filter(None, (_replay(case, sizes) for _ in range(count - 1)))]
    return timing.device_us(rotation), wanted > _MOST_SETS


def _replay(case: Case, sizes: dict[str, Any]) -> Callable[[], object] | None:
    torch.cuda.manual_seed(0)
    with noting_calls(case) as calls:
        case(**sizes)
    return (lambda: [replay() for replay in calls.replays]) if calls.replays else None
