"""The notebooks that ship with the package, and the measurements stored beside them."""

import json
from pathlib import Path
from typing import Any

__all__ = ["load"]

_PACKAGE = Path(__file__).resolve().parent
# A wheel has them inside the package, and a checkout beside it.
NOTEBOOKS = _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent / "notebooks"


def load(name: str) -> dict[str, Any]:
    """A stored measurement, such as "gdn". Each names the device that it was taken on."""
    files = {path.stem: path for path in sorted((NOTEBOOKS / "data").glob("*.json"))}
    if name not in files:
        raise ValueError(f"no stored result is called {name!r}; there are {', '.join(files)}")
    return json.loads(files[name].read_text(encoding="utf-8"))
