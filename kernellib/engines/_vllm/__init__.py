"""The plugin for vLLM, with one module for each family's call sites."""

from kernellib.engines import _switch
from kernellib.engines._errors import PluginError
from kernellib.engines._settings import KERNELS, Settings
from kernellib.engines._vllm import gdn, moe, paged_decode, sampling, turboquant

VLLM = _switch.Engine(
    "vLLM", "vllm", "0.35.0", (*gdn.SITES, *turboquant.SITES, *paged_decode.SITES, *sampling.SITES, *moe.SITES)
)
# These kernels choose their tiles or splits by the batch, so a request's last bits depend on the others.
BATCH_DEPENDENT = frozenset({"gdn", "turboquant", "paged_decode", "moe"})


def switch_on(settings: Settings) -> None:
    from vllm import envs

    if getattr(envs, "VLLM_BATCH_INVARIANT", False) and (families := sorted(settings.families & BATCH_DEPENDENT)):
        raise PluginError(
            f"VLLM_BATCH_INVARIANT is on, but the results of {', '.join(families)} depend on the batch in their last "
            f"bits; turn it off, or set {KERNELS}=sampling"
        )
    _switch.switch_on(VLLM, settings)
