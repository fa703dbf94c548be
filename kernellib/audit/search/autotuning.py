"""Chooses the sizes at which a search must audit every autotune configuration.

A case may have hundreds of configurations, each of which is compiled again for some sizes. So the search goes ahead
with the first. It then audits them all at the sizes chosen here, and at the others for as long as there is time.
"""

from collections.abc import Sequence

from kernellib.audit.model.runs import Run


def key_sizes(runs: Sequence[Run], name: str, each_kernel: bool) -> list[int]:
    """For each kernel, the largest size below the first fault, and the largest odd one, which no block divides."""
    chosen: set[int] = set()
    for kernel in {kernel for run in runs for kernel in run.kernels}:
        sizes = []
        for run in runs:
            if kernel in run.faulty_kernels or (run.faulty_kernels and not each_kernel):
                break
            if kernel in run.kernels and run.outcome != "raised":
                sizes.append(run.sizes[name])
        chosen.update(sizes[-1:], [size for size in sizes if size % 2][-1:])
    return sorted(chosen, reverse=True)


def failing_configs(runs: Sequence[Run]) -> frozenset[str]:
    """The configurations that fail at each kernel's first failing size."""
    configs: set[str] = set()
    failed: set[str] = set()
    for run in runs:
        faulty = [it for it in run.launches if it.result.faults and it.result.kernel not in failed]
        configs.update(it.config for it in faulty if it.config is not None)
        failed |= run.faulty_kernels
    return frozenset(configs)
