"""Plugins that run vLLM and SGLang on our kernels. `KERNELLIB_KERNELS` switches them on.

An engine imports this module in each of its processes, so it imports nothing more until the switch is on. That also
keeps a broken dependency out of the import, whose failure the engines would only log.
"""

import os
from typing import Any

from kernellib.engines._errors import PluginError
from kernellib.engines._settings import read_settings

__all__ = ["PluginError", "register_sglang", "register_vllm", "report", "reset"]


def register_vllm() -> None:
    """The entry point in `vllm.general_plugins`."""
    if settings := read_settings(os.environ):
        from kernellib.engines import _vllm

        _vllm.switch_on(settings)


def register_sglang() -> None:
    """The entry point in `sglang.srt.plugins`."""
    try:
        if settings := read_settings(os.environ):
            from kernellib.engines import _sglang

            _sglang.switch_on(settings)
    except Exception as error:
        # SGLang logs a plugin's exception and serves without it, but it lets an exit through.
        raise SystemExit(f"kernellib cannot be switched on: {error}") from error


def report() -> dict[str, dict[str, Any]]:
    """What each call site has done in this process, by its name. In verify mode this waits for the device.

    `calls` counts the calls that our kernels served, and `declined` those that went to the engine, by their reason.
    Neither sees the replays of a CUDA graph. `compared` does: it holds, for each quantity that verify mode compares,
    the numbers of `calls`, `rows` and `padded_rows`, and the `largest` difference.
    """
    from kernellib.engines._tally import tally

    return tally.report()


def reset() -> None:
    """Set every number of `report` to zero, such as after an engine has warmed up."""
    from kernellib.engines._tally import tally

    tally.reset()
