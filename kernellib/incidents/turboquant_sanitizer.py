"""`python -m kernellib.incidents.turboquant_sanitizer FILE` stores what compute-sanitizer says of each variant."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kernellib._files import write_whole
from kernellib._machine import machine
from kernellib.incidents import turboquant_tail

# The last tile then has 6 live lanes, 10 masked ones within the table, and 48 past its end.
LENGTH = 70


def sanitize(variant: str) -> dict[str, Any]:
    code = f"import {turboquant_tail.__name__} as tail; tail.decode({LENGTH}, {variant!r}).cpu(); print('finished')"
    command = ["compute-sanitizer", "--report-api-errors", "no", "--show-backtrace", "no", sys.executable, "-c", code]
    # torch's allocator would put the table inside a larger block, where an overrun goes unseen.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    log = subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stdout
    errors = int(re.findall(r"ERROR SUMMARY: (\d+) error", log)[0])
    if not errors and "finished" not in log:
        raise RuntimeError(f"the {variant!r} variant did not run under compute-sanitizer:\n{log}")
    first = re.search(r"Invalid.*?(?=\n=+ *\n)", log, re.DOTALL)
    lines = [line.lstrip("= ") for line in first[0].splitlines()] if first else []
    return {"variant": variant, "errors": errors, "first_error": lines}


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(sanitize, (*turboquant_tail.VARIANTS, "kernellib")))
    tool = subprocess.check_output(["compute-sanitizer", "--version"], text=True).splitlines()[-1]
    result = machine([]) | {"compute_sanitizer": tool, "length": LENGTH, "rows": rows}
    write_whole(Path(sys.argv[1]), json.dumps(result, indent=1) + "\n")
