"""The plugin for SGLang, with one module for each family's call sites. SGLang has no TurboQuant."""

from kernellib.engines import _switch
from kernellib.engines._settings import Settings
from kernellib.engines._sglang import gdn, moe, paged_decode, sampling

SGLANG = _switch.Engine("SGLang", "sglang", "1.0.1", (*gdn.SITES, *paged_decode.SITES, *sampling.SITES, *moe.SITES))


def switch_on(settings: Settings) -> None:
    _switch.switch_on(SGLANG, settings)
