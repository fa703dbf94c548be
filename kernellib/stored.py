"""The notebooks that ship with the package, and the measurements stored beside them."""

import json
from pathlib import Path
from typing import Any

__all__ = ["load", "names"]

_PACKAGE = Path(__file__).resolve().parent
# A wheel has them inside the package, and a checkout beside it.
NOTEBOOKS = _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent / "notebooks"


def names() -> list[str]:
    return sorted(path.stem for path in (NOTEBOOKS / "data").glob("*.json"))


def load(name: str) -> dict[str, Any]:
    """A stored measurement, such as "gdn". Each names the device that it was taken on."""
    if name not in names():
        raise ValueError(f"no stored result is called {name!r}; there are {', '.join(names())}")
    return json.loads((NOTEBOOKS / "data" / f"{name}.json").read_text(encoding="utf-8"))
