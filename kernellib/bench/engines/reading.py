"""Sorts a profile's kernels by their job, and says whether a check passed."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from kernellib.bench.engines.setups import SAMPLER, SETUPS

# For each family, what the names of our kernels contain, and then those of vLLM's.
FAMILIES = {
    "gdn": (r"^gdn_decode_kernel|^kernel_cutlass.*(gdn|Gdn|DeltaRule)", r"delta_rule"),
    "turboquant": (
        # Its merge is paged decode's, with `yields_early` false.
        r"^(turboquant_\w+|rotate_queries|merge_splits)_kernel"
        r"|^kernel_cutlass.*((?i:turboquant)|rotate_q|merge_seg|merge_blocks_Scratch\w+_False_)",
        r"^_tq_|^_fwd_kernel_stage2",
    ),
    "paged_decode": (
        r"^(block_table|merge_table_splits)_kernel|^kernel_cutlass.*(paged_decode|PagedDecode|merge_blocks)",
        r"flash::|flash_fwd|FlashAttn",
    ),
    "sampling": (
        r"^(summarise|draw|propose)_kernel|^kernel_cutlass.*(?i:sampl|draw)",
        r"^_(topk_topp|topp_sb|gumbel|temperature|min_p)_|flashinfer::sampling",
    ),
    "moe": (r"^moe_topk_kernel", r"topkGating|moeTopK|moeSoftmax"),
}
JOBS = {
    "gdn": "GDN",
    "turboquant": "TurboQuant",
    "paged_decode": "attention",
    "sampling": "sampling",
    "moe": "MoE routing",
}
PRODUCTS, REST = "matrix products", "the rest"
# bf16 keeps 8 bits, so two correct results may differ by 0.004. A wrong slot or a missed token differs by about 1.
LIMITS = {"output": 0.02, "state": 0.02, "weights": 0.001, "bytes": 0.02, "tokens": 0.1, "experts": 0, "padding": 0}


def our_family(kernel: str) -> str | None:
    return next((family for family, (ours, _) in FAMILIES.items() if re.search(ours, kernel)), None)


def job(kernel: str) -> str:
    theirs = (family for family, (_, pattern) in FAMILIES.items() if re.search(pattern, kernel))
    if family := our_family(kernel) or next(theirs, None):
        return JOBS[family]
    return PRODUCTS if re.search(r"(?i)gemm|gemv|nvjet|fused_moe_kernel|splitK", kernel) else REST


def short_name(kernel: str) -> str:
    """A kernel's name without the types and the options that CuTe DSL and C++ add to it."""
    if kernel.startswith("kernel_cutlass_"):
        name = kernel.removeprefix("kernel_cutlass_").removeprefix("kernel_")
        return re.split(r"til(?:e|ing)Til|slotSlot|_tensorptr|_Scratch|_Results", name)[0][:56]
    inner = re.search(r"FlashAttn\w+", kernel)
    return inner[0] if inner else re.split(r"[<(]", kernel.removeprefix("void "))[0]


def microseconds_by_job(kernels: Sequence[dict[str, Any]]) -> dict[str, float]:
    totals = dict.fromkeys([PRODUCTS, REST, *JOBS.values()], 0.0)
    for kernel in kernels:
        totals[job(kernel["name"])] += kernel["us"]
    return totals


def our_launches(kernels: Sequence[dict[str, Any]]) -> dict[str, float]:
    """In one step, by family."""
    launches: dict[str, float] = {}
    for kernel in kernels:
        if family := our_family(kernel["name"]):
            launches[family] = launches.get(family, 0) + kernel["launches"]
    return launches


def problems(name: str, check: dict[str, Any]) -> Iterator[str]:
    """Each reason why a check does not show what it is meant to."""
    setup, launches = SETUPS[name], our_launches(check["kernels"])
    for label in setup.sites:
        compared = check["sites"].get(label, {}).get("compared", {})
        if not any(numbers["rows"] for numbers in compared.values()):
            yield f"{label} has no comparison on record"
        if label.partition(":")[0] not in launches:
            yield f"the profile has no launch of ours for {label}"
    in_graphs = {}
    for label, site in check["sites"].items():
        for quantity, numbers in site["compared"].items():
            if not numbers["largest"] <= LIMITS[quantity]:
                yield f"{label} differs by {numbers['largest']:.2g} in its {quantity}; the limit is {LIMITS[quantity]}"
            if label != SAMPLER and numbers["calls"] > site["calls"] and numbers["padded_rows"]:
                in_graphs[label.partition(":")[0]] = True
    if setup.graphs:
        for family in sorted({label.partition(":")[0] for label in setup.sites if label != SAMPLER} - set(in_graphs)):
            yield f"{family} has no replay of a padded batch on record"
    if setup.speculates and check["most_tokens_in_a_step"] < 2:
        yield "no draft was accepted"
