"""What every page and every explorer must do in a browser."""

import ast
import functools
import re
from urllib.parse import urlsplit

from kernellib.incidents.gdn.pool import HEAD_ELEMENTS, MODELS, STATE_BYTES
from kernellib.viz.explorers._growing_tensors import state_pool
from kernellib.viz.explorers.overflow import frame

PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1400, "height": 900}
STATE_POOL = state_pool(MODELS, STATE_BYTES, HEAD_ELEMENTS)

# A cell for each kind of explorer, by its `data-explorer`.
EXPLORERS = {
    "overflow": """
from kernellib.incidents.gdn.pool import HEAD_ELEMENTS, MODELS, STATE_BYTES
from kernellib.viz.explorers.overflow import explore_overflow
explore_overflow(MODELS, STATE_BYTES, HEAD_ELEMENTS, model="Qwen3-Next-80B-A3B", dtype="float32", padding_heads=1)
""",
    "lanes": """
from kernellib.audit.model.findings import Access, Lane, LaneTrace
from kernellib.audit.model.records import SourceLine
from kernellib.viz.lane_explorer import explore_lanes
def tail(length):
    lanes = tuple(Lane(n, n, n, "live" if n < length else "out-of-range") for n in range(8))
    return LaneTrace(Access(0, "load", "$x$", SourceLine("kernel.py", 7)), (0, 0, 0), (), lanes, 0, length, 4)
explore_lanes({str(length): tail(length) for length in (8, 7, 6)}, slider="length")
""",
    "tiles": """
import torch
from kernellib import workbench
from kernellib.ops import moe
workbench.tiles(lambda: moe.moe_fused_topk(torch.randn(9, 60, device="cuda"), 2, True))
""",
    "stepper": """
import torch
from kernellib import workbench
from kernellib.ops import moe
workbench.step(lambda: moe.moe_fused_topk(torch.randn(4, 64, device="cuda"), 2, True))
""",
    "ptx": """
from kernellib import workbench
from kernellib.incidents.gdn import cases as gdn_cases
from kernellib.ops import gdn
workbench.ptx(gdn_cases.any_slot, edits=workbench.edit(gdn, TILE_ELEMENTS=2048), slots=8, heads=32)
""",
    "scales": "from kernellib.viz.explorers.scales import explore_scales\nexplore_scales(2880, 90)",
}
# Outputs with no controls, by the selector of each.
STILLS = {
    ".kl-source:has(pre)": "from kernellib.viz import text\ntext.diff('i = slot\\nkept', 'i = int64(slot)\\nkept')",
    ".kl-check": """
import torch
from kernellib import workbench
from kernellib.ops import moe
wrong = workbench.edit(moe).replace("weights * scale", "weights * 2", inside="moe_topk_kernel")
workbench.check(lambda: moe.moe_fused_topk(torch.randn(4, 64, device="cuda"), 2, True), edits=wrong, audit=False)
""",
    ".kl-audit": """
from kernellib import audit
from kernellib.incidents.moe import cases as moe_cases
audit.check(moe_cases.small_router, experts=256, topk=8, rows=range(1, 2**24))
""",
}

_CONTROLS = "input, select, button, [tabindex='0']"
_UNNAMED = """controls => controls
  .filter(it => !(it.ariaLabel || it.labels?.[0]?.innerText.trim() || (it.localName === "button" && it.innerText)))
  .map(it => it.outerHTML)"""
# Text and controls that stick out, unless a box that scrolls holds them.
_OUTSIDE = """root => {
  const box = root.getBoundingClientRect();
  const scrolls = it => it !== root
    && (["auto", "scroll"].includes(getComputedStyle(it).overflowX) || scrolls(it.parentElement));
  return [...root.querySelectorAll("*")].filter(it => {
    const {left, right, width} = it.getBoundingClientRect();
    return width && (left < box.left - 1 || right > box.right + 1) && !scrolls(it.parentElement);
  }).map(it => it.outerHTML.slice(0, 100));
}"""
# Each text's WCAG contrast with the backgrounds behind it. A canvas does the blending, and reads any CSS colour.
_CONTRASTS = """root => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = colours => {
    for (const colour of ["white", ...colours]) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(level => level / 255)
      .map(level => level <= 0.04045 ? level / 12.92 : ((level + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = it => it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : [];
  const shows = it => it.matches("select, input[type=number]")
    || [...it.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim());
  return [...root.querySelectorAll("*")].filter(it => it.checkVisibility() && shows(it)).map(it => {
    const style = getComputedStyle(it), ink = it instanceof SVGElement ? style.fill : style.color;
    const ratio = luminance([...behind(it), ink]) / luminance(behind(it));
    return [it.outerHTML.slice(0, 100), Math.max(ratio, 1 / ratio)];
  });
}"""


@functools.cache
def explorer_html(kind):
    """What the cell in EXPLORERS shows, without the cost of a Jupyter kernel."""
    *statements, last = ast.parse(EXPLORERS[kind]).body
    names = {}
    exec(compile(ast.Module(statements, []), kind, "exec"), names)
    return eval(ast.unparse(last), names)._repr_html_()


class Watch:
    def __init__(self, browser):
        self.complaints, self._browser, self._contexts = [], browser, []

    def open(self, url, viewport=DESKTOP, **options):
        context = self._browser.new_context(viewport=viewport, **options)
        self._contexts.append(context)
        context.set_default_timeout(90_000)
        # From a file, every host is another host.
        elsewhere = re.compile(rf"^(?!file:|\w+://{re.escape(urlsplit(url).netloc or ' ')}/)")
        context.route(elsewhere, lambda route: (self.complaints.append(route.request.url), route.abort()))
        page = context.new_page()
        page.on("console", lambda message: self.complaints.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.goto(url)
        return page

    def close(self):
        for context in self._contexts:
            context.close()


def check_keyboard(explorer):
    """Tab visits each control in turn, each has a name, and the keys change what the explorer says."""
    keyboard = explorer.page.keyboard
    controls = explorer.locator(_CONTROLS).filter(visible=True)
    assert controls.count() > 0
    assert controls.evaluate_all(_UNNAMED) == []
    controls.first.focus()
    for control in controls.all():
        assert control.evaluate("it => it === document.activeElement")
        keyboard.press("Tab")
    for control in explorer.locator("input[type=range], [tabindex='0']").filter(visible=True).all():
        control.focus()
        for keys in (["ArrowLeft", "ArrowRight"], ["ArrowUp", "ArrowDown"]):
            texts = {explorer.inner_text()}
            for key in keys:
                keyboard.press(key)
                texts.add(explorer.inner_text())
            assert len(texts) > 1, keys
            assert control.evaluate("it => it === document.activeElement")


def check_looks(explorer):
    assert explorer.evaluate(_OUTSIDE) == []
    contrasts = explorer.evaluate(_CONTRASTS)
    assert contrasts
    assert [(text, ratio) for text, ratio in contrasts if ratio < 4.5] == []


def check_overflow_numbers(explorer, chosen, index):
    """The script's numbers, sentences and marks are Python's."""
    expected = frame(chosen, index)
    shown = explorer.evaluate("""root => {
      const read = (key, value) => [...root.querySelectorAll(`[data-${key}]`)].map(it => [it.dataset[key], value(it)]);
      return Object.fromEntries([
        ...read("text", it => it.textContent),
        ...["x", "width"].flatMap(key => read(key, it => it.getAttribute(key))),
        ["parts", Object.fromEntries(read("parts", it => +it.style.flexGrow))],
      ]);
    }""")
    assert shown == expected
