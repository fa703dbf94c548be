"""Launches in another process, which the auditor cannot follow."""

from multiprocessing.process import BaseProcess

from kernellib.audit.capture import recording


def install() -> None:
    start_process = BaseProcess.start

    def start(self: BaseProcess) -> None:
        recording.current().gap("Another process starts here, and the auditor cannot see its launches.")
        start_process(self)

    BaseProcess.start = start  # type: ignore[method-assign]
