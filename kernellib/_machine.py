"""The device and the versions that a stored measurement was taken with."""

import importlib
from collections.abc import Iterable
from typing import Any

import torch


def machine(packages: Iterable[str]) -> dict[str, Any]:
    versions = {name: str(importlib.import_module(name).__version__) for name in ("torch", "triton", *packages)}
    return {"device": torch.cuda.get_device_name(), "versions": versions}
