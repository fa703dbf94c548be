"""An autotuner's `best_config`, which on a GPU may be any configuration that was timed."""

from collections.abc import Hashable, Mapping
from typing import Any

from triton.runtime.autotuner import Config

from kernellib.audit.capture import recording


class AnyWinner(Config):
    """It prints as the first configuration. Any other use runs the case once for each that may win."""

    def __init__(self, tuning_key: Hashable, configs: Mapping[str, Config]) -> None:
        self._tuning_key, self._configs = tuning_key, configs

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name != "__dict__":
            return super().__getattribute__(name)
        return getattr(self._chosen(), name)

    def __str__(self) -> str:
        return next(iter(self._configs))

    def __eq__(self, other: Any) -> bool:
        return self._chosen() == other

    def __hash__(self) -> int:
        return hash(self._chosen())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._chosen().__reduce_ex__(protocol)

    def _chosen(self) -> Config:
        return self._configs[recording.current().choose_winner(self._tuning_key, tuple(self._configs))]
