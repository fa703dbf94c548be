"""The plugins' logger."""

import logging

log = logging.getLogger("kernellib.engines")


def show_log() -> None:
    """vLLM configures only its own logger, and SGLang none before it loads plugins, so this one needs a handler."""
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[kernellib pid=%(process)d] %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.propagate = False
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
