"""A temporary folder that goes away, with the processes that use it, even if this process is killed."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from kernellib.publish import _cleaner


@dataclass(frozen=True)
class Scratch:
    folder: Path
    _to_cleaner: IO[bytes]

    def kill_at_end(self, process_group: int) -> None:
        self._to_cleaner.write(b"%d\n" % process_group)


@contextlib.contextmanager
def scratch(inside: Path | None = None) -> Iterator[Scratch]:
    parent = (inside or Path(tempfile.gettempdir())).absolute()
    # By its path, since importing the package would take seconds. Its own session keeps it out of a kill of our group.
    command = [sys.executable, "-I", "-S", _cleaner.__file__, str(parent)]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as cleaner:
        assert cleaner.stdin
        assert cleaner.stdout
        name = cleaner.stdout.readline().decode().strip()
        if not name:
            raise OSError(f"cannot make a temporary folder in {parent}")
        yield Scratch(parent / name, cleaner.stdin)
