"""Hashing a varying size would end the proof of a range, so `lru_cache` gets a second cache for such calls."""

import functools
import sys
from types import ModuleType
from typing import Any

import wrapt

from kernellib.audit.capture import frames
from kernellib.audit.model.ranges.polynomials import Polynomial
from kernellib.audit.model.ranges.varying import Varying


def install() -> None:
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        if "__file__" in names and not frames.is_machinery(str(names["__file__"])):
            names |= {name: _ByFormula(it) for name, it in names.items() if type(it) is functools._lru_cache_wrapper}


class _ByFormula(wrapt.ObjectProxy):
    def __init__(self, cached: Any) -> None:
        super().__init__(cached)
        self._self_results: dict[Any, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        formulas: list[Polynomial] = []
        key = _with_formulas((args, tuple(kwargs.items())), formulas)
        if not formulas:
            return self.__wrapped__(*args, **kwargs)
        if key not in self._self_results:
            self._self_results[key] = self.__wrapped__.__wrapped__(*args, **kwargs)
        return self._self_results[key]


def _with_formulas(value: Any, found: list[Polynomial]) -> Any:
    if isinstance(value, Varying):
        found.append(value.polynomial)
        return value.polynomial
    return tuple(_with_formulas(item, found) for item in value) if isinstance(value, tuple) else value
