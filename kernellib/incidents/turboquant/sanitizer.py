"""`python -m kernellib.incidents.turboquant.sanitizer FILE` stores what compute-sanitizer says of each variant."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kernellib import _sanitizer
from kernellib._files import write_whole
from kernellib._machine import machine
from kernellib.incidents.turboquant import tail as turboquant_tail

# The last tile then has 6 live lanes, 10 masked ones within the table, and 48 past its end.
LENGTH = 70
_SECONDS = 600


def sanitize(variant: str) -> dict[str, Any]:
    code = f"import {turboquant_tail.__name__} as tail; tail.decode({LENGTH}, {variant!r}).cpu(); print('finished')"
    done = _sanitizer.run(["-c", code], [*_sanitizer.IGNORE_API_ERRORS, "--show-backtrace", "no"], _SECONDS)
    log = done.stdout
    summary = re.search(r"ERROR SUMMARY: (\d+) error", log)
    if summary is None or not ((errors := int(summary[1])) or "finished" in log):
        raise RuntimeError(f"the {variant!r} variant did not run under compute-sanitizer:\n{log}{done.stderr}")
    first = re.search(r"Invalid.*?(?=\n=+ *\n)", log, re.DOTALL)
    lines = [line.lstrip("= ") for line in first[0].splitlines()] if first else []
    return {"variant": variant, "errors": errors, "first_error": lines}


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(sanitize, (*turboquant_tail.VARIANTS, "kernellib")))
    tool = subprocess.check_output([_sanitizer.PROGRAM, "--version"], text=True).splitlines()[-1]
    result = machine([]) | {"compute_sanitizer": tool, "length": LENGTH, "rows": rows}
    write_whole(Path(sys.argv[1]), json.dumps(result, indent=1) + "\n")
