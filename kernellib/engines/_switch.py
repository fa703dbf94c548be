"""Puts our functions in the place of an engine's, and sends each call to one or the other."""

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import wrapt
from torch.compiler import is_compiling

from kernellib.engines._comparing import Comparison
from kernellib.engines._errors import PluginError
from kernellib.engines._log import log, show_log
from kernellib.engines._settings import FAMILIES, KERNELS, Settings
from kernellib.engines._sites import Site, Source, changes
from kernellib.engines._tally import tally

MARK = "_kernellib_site"


class Engine(NamedTuple):
    title: str
    package: str
    release: str  # The one that the sites were written for.
    sites: Sequence[Site]


def switch_on(engine: Engine, settings: Settings) -> None:
    """Check every chosen site now, and replace each when the engine imports its module."""
    if torch.version.hip:
        raise PluginError(f"kernellib's kernels need an NVIDIA GPU, and this torch is built for ROCm; unset {KERNELS}")
    sites = [site for site in engine.sites if site.family in settings.families]
    found = {site.family for site in sites}
    if absent := sorted(settings.named - found) or (not found and sorted(settings.families)):
        raise PluginError(f"{engine.title} has no call for {', '.join(absent)}; take it out of {KERNELS}")
    _check(engine, sites)
    show_log()
    for family in FAMILIES:
        if names := [site.name for site in sites if site.family == family and site.ours]:
            log.info("%s: replacing %s's %s.", family, engine.title, ", ".join(names))
    if settings.verify:
        log.info("Verify mode is on: both kernels run on each call, which is slow, and ours gives the result.")
    for site in sites:
        for module in site.modules:
            wrapt.register_post_import_hook(functools.partial(_replace, engine.title, site, settings.verify), module)


def _check(engine: Engine, sites: Sequence[Site]) -> None:
    source = Source(engine.package)
    found = dict.fromkeys((site.family, change) for site in sites for change in changes(site, source))
    if found:
        try:
            installed = importlib.metadata.version(engine.package)
        except importlib.metadata.PackageNotFoundError:
            installed = "one of unknown version"
        listed = "".join(f"\n  {family}: {change}" for family, change in found)
        left_out = ",".join(dict.fromkeys(f"-{family}" for family, _ in found))
        raise PluginError(
            f"kernellib's plugin is written for {engine.title} {engine.release}, and these call sites differ in the "
            f"installed release, {installed}:{listed}\n"
            f"Install {engine.title} {engine.release}, or leave those families out with {KERNELS}=all,{left_out}"
        )


def _replace(title: str, site: Site, verify: bool, module: ModuleType) -> None:
    *classes, name = site.name.split(".")
    owner = functools.reduce(getattr, classes, module)
    if not hasattr(owner, name):
        raise PluginError(
            f"{module.__name__} has no {site.name} on this platform; add -{site.family} to {KERNELS} to leave it out"
        )
    original = getattr(owner, name)
    # A module may have imported the name from another in which it is already replaced.
    if getattr(original, MARK, None) is not site:
        setattr(owner, name, _dispatcher(title, site, verify, original))


def _dispatcher(title: str, site: Site, verify: bool, original: Callable[..., Any]) -> Callable[..., Any]:
    counts = tally.site(site.label, title)
    ours = site.ours
    if ours and verify:
        assert site.verify is not None
        ours = functools.partial(site.verify, Comparison(site.label, ours, original))

    @torch.compiler.assume_constant_result
    def note_tracing() -> bool:
        """torch.compile calls this while it traces, and does not trace into it."""
        counts.decline("torch.compile traces this call, and compiled code could not fall back")
        return True

    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            note_tracing()
        elif ours is None:
            counts.decline(site.lacking)
        else:
            try:
                result = ours(*arguments, **keywords)
            except ValueError as refusal:
                counts.decline(str(refusal))
            else:
                counts.serve()
                return result
        return original(*arguments, **keywords)

    # The attributes of a compiled function are not copied, since torch.compile would follow them around this one.
    functools.update_wrapper(dispatch, original, updated=())
    setattr(dispatch, MARK, site)
    return dispatch
