import logging

import pytest

from kernellib import engines
from kernellib.engines._log import log

# Otherwise the totals are logged at exit, to a stream that pytest has closed.
log.addHandler(logging.NullHandler())


@pytest.fixture(autouse=True)
def _fresh_counts():
    engines.reset()


@pytest.fixture
def logged(monkeypatch):
    """The plugin's messages."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    return messages
