"""Runs each engine in a process of its own, so that they all start at once and a failure takes no other with it."""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kernellib.bench.engines.server import Server
from kernellib.bench.engines.setups import Setup

# The engine stays in its child, and needs no network.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}
LOG_LINES = 25


class ChildError(RuntimeError):
    """An engine raised an exception, died, or ran out of time."""


class Child:
    def __init__(self, setup: Setup, log: Path, kernels: str, deadline: float, server: type = Server) -> None:
        """`kernels` is the plugin's switch. A setup that is checked runs in verify mode."""
        self._log, self._deadline = log, deadline
        self._model = tempfile.TemporaryDirectory(prefix="kernellib-model-")
        switch = {"KERNELLIB_KERNELS": kernels, "KERNELLIB_VERIFY": str(int(bool(setup.sites)))}
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(server, far_end, log, ENVIRONMENT | switch))
        self._process.start()
        far_end.close()
        self.send("start", setup, Path(self._model.name))

    def send(self, method: str, *arguments: object) -> None:
        """Call a method of the child's `Server`, without waiting for it."""
        self._method = method
        try:
            self._pipe.send((method, arguments))
        except OSError:
            raise self._failure("died before") from None

    def receive(self) -> Any:
        try:
            if not self._pipe.poll(max(self._deadline - time.monotonic(), 0)):
                raise self._failure("ran out of time in")
            error, result = self._pipe.recv()
        except (EOFError, OSError):
            raise self._failure("died in") from None
        if error:
            raise ChildError(f"{self._log.stem} failed in {self._method}:\n{error}")
        return result

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def signal(self, number: signal.Signals) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._model.cleanup()

    def _failure(self, how: str) -> ChildError:
        lines = self._log.read_text(errors="replace").splitlines()[-LOG_LINES:] if self._log.exists() else []
        return ChildError("\n".join([f"{self._log.stem} {how} {self._method}. Its log ends:", *lines]))


def _serve(server_type: type, pipe: Connection, log: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    server = server_type()
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            pipe.send((None, getattr(server, method)(*arguments)))
        except Exception:
            traceback.print_exc()
            pipe.send((traceback.format_exc(), None))
