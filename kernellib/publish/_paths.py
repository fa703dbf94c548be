"""Take the author's absolute paths out of what a run printed, since a report is made to be shared."""

import copy
import re
import site
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any

import kernellib
from kernellib.publish.parameters import INJECTED_TAG
from kernellib.publish.runs import Run

# A path starts after a terminal's colour code, in a file URL, after an escaped line break, or where no word, URL or
# closing tag runs into it.
_START = r"(?P<before>\x1b\[[\d;]*m|file://|\\[nt]|(?<![\w/.+<~…-])(?:-[IL])?)"
_ANY_PATH = re.compile(_START + r"/(?P<top>[\w.-]+)/(?:[\w.@+=-]+/)*(?P<name>[\w.@+=-]+)")
# These are the same on every machine.
_SYSTEM_FOLDERS = {"bin", "dev", "etc", "lib", "proc", "sys", "usr"}
_TEXT_TYPES = re.compile(r"text/.*|.*(json|xml|javascript)")


def without_local_paths(run: Run) -> Run:
    """Paths become relative to their package, the working folder or the home folder. Of others only the name stays."""
    roots = _roots(run.folder)
    longest_first = "|".join(map(re.escape, sorted(roots, key=len, reverse=True)))
    known = re.compile(rf"{_START}(?P<root>{longest_first})(?:(?P<slash>/)|(?![\w-]|\.\w))")

    def from_root(match: re.Match[str]) -> str:
        short = roots[match["root"]]
        return match["before"] + (f"{short}/".removeprefix("./") if match["slash"] else short)

    def shorten(value: Any) -> Any:
        if isinstance(value, str):
            return _ANY_PATH.sub(_name_only, known.sub(from_root, value))
        if isinstance(value, dict):
            return {shorten(key): shorten(item) for key, item in value.items()}
        return [shorten(item) for item in value] if isinstance(value, list) else value

    notebook = copy.deepcopy(run.notebook)
    for cell in notebook.cells:
        if INJECTED_TAG in cell.metadata.get("tags", ()):
            cell.source = shorten(cell.source)
        for output in cell.get("outputs", ()):
            output.update({key: shorten(value) for key, value in output.items() if key != "data"})
            data = output.get("data", {})
            data.update({kind: shorten(value) for kind, value in data.items() if _TEXT_TYPES.fullmatch(kind)})
    return replace(run, notebook=notebook, failure=shorten(run.failure))


def _roots(notebook_folder: Path | None) -> dict[str, str]:
    """Each spelling of each known folder, and what stands for it."""
    home = Path.home()
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    folders = [*map(Path, libraries), Path(kernellib.__file__).parents[1], Path.cwd(), notebook_folder or Path.cwd()]
    roots: dict[str, str] = {}
    for folder in folders:
        roots |= {str(folder): ".", str(folder.resolve()): "."}
        if home in folder.parents:  # IPython's tracebacks write these with a tilde.
            roots[f"~/{folder.relative_to(home)}"] = "."
    roots |= {str(home): "~", str(home.resolve()): "~"}
    return {root: short for root, short in roots.items() if root != "/"}


def _name_only(match: re.Match[str]) -> str:
    # Text such as /v1/models only looks like a path.
    is_local = match["top"] not in _SYSTEM_FOLDERS and match["top"] in {path.name for path in Path("/").iterdir()}
    return f"{match['before']}…/{match['name']}" if is_local else match[0]
