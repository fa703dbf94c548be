"""A program that makes a temporary folder, and removes it when its own standard input closes.

That happens however its parent ends, even by SIGKILL. It first kills the process groups that its input named.
"""

import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path


def main(parent_folder: str) -> None:
    # A job scheduler signals every process of a job.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with tempfile.TemporaryDirectory(prefix=".kl", dir=parent_folder) as folder:
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), f"{Path(folder).name}\n".encode())
        for group in sys.stdin.read().split():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(group), signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
