const control = name => root.querySelector(`[name=${name}]`);
const [rowSlider, statementSlider, alone] = ["row", "statement", "alone"].map(control);
const [python, assembly, says] = [".kl-python", ".kl-assembly", ".kl-says"].map(each => root.querySelector(each));
const commas = number => number.toLocaleString("en-US");
const version = () => data.versions[control("version")?.value ?? 0];
const chosenRow = () => version().linked[rowSlider.value];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), {className});
  made.append(...children);
  return made;
}

function prepare(each) {
  each.rowsOf = each.runs.flatMap(([chain, length]) => Array(length).fill(each.chains[chain]));
  each.linked = each.rows.flatMap((row, number) => row.count ? [number] : []);
  const bytes = Uint8Array.from(atob(each.text), letter => letter.charCodeAt(0));
  new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text().then(text => {
    each.statements = text.split("\n");
    if (each === version()) { list(); draw(); }
  });
}

function list() {
  const {rows, statements} = version();
  // The first frame stays until the PTX is unpacked.
  if (!statements) return;
  python.replaceChildren(...rows.flatMap((row, number) => {
    const count = (row.count ? commas(row.count) : "") + (row.change ? ` (${row.change})` : "");
    const cells = [String(row.line), row.text ?? "", count].map(text => element("span", "", text));
    const line = element("div", row.edited ? "kl-row kl-edited" : "kl-row", ...cells);
    // A wrapped line continues deeper than it starts.
    cells[1].style.setProperty("--kl-hang", `${(row.text ?? "").search(/\S|$/) + 4}ch`);
    if (row.count) line.dataset.row = number;
    return row.heading ? [element("div", "kl-heading", row.heading), line] : [line];
  }));
  const lines = document.createDocumentFragment();
  statements.forEach((text, number) => lines.appendChild(element("div", "", text)).dataset.statement = number);
  assembly.replaceChildren(lines);
  root.dataset.listed = data.versions.indexOf(version());
}

function reveal(pane, line) {
  if (!line) return;
  const top = line.offsetTop - pane.scrollTop;
  if (top < 0 || top + line.offsetHeight > pane.clientHeight) pane.scrollTop = line.offsetTop - pane.clientHeight / 3;
}

function draw() {
  const {rows, rowsOf, statements} = version(), here = +statementSlider.value, chain = rowsOf[here];
  if (!statements) return;
  const row = chain.includes(chosenRow()) ? chosenRow() : undefined;
  const owner = number => rows.findLast((each, at) => at <= number && each.heading).heading.split(",")[0];
  const calls = chain.length > 1 ? ` It is from ${chain.map(each => `${owner(each)}:${rows[each].line}`).join(", called at ")}.` : "";
  const place = `Marked: PTX line ${commas(here + 1)} of ${commas(rowsOf.length)}.`;
  says.textContent = row === undefined ? `${place} The compiler gives it no source line.` : `${rows[row].says} ${place}${calls}`;
  rowSlider.ariaValueText = `line ${rows[chosenRow()]?.line}`;
  statementSlider.ariaValueText = statements[here];
  for (const line of python.querySelectorAll("[data-row]")) {
    line.classList.toggle("kl-lit", +line.dataset.row === row);
    line.classList.toggle("kl-chain", +line.dataset.row !== row && chain.includes(+line.dataset.row));
  }
  [...assembly.children].forEach((line, number) => {
    const lit = rowsOf[number].includes(row), className = (lit ? "kl-lit" : "") + (number === here ? " kl-here" : "");
    if (line.className !== className) line.className = className;
    line.toggleAttribute("hidden", alone.checked && !lit && number !== here);
  });
  reveal(python, python.querySelector(".kl-lit"));
  reveal(assembly, assembly.children[here]);
}

function followRow() {
  const {rowsOf} = version();
  statementSlider.value = Math.max(0, rowsOf.findIndex(rows => rows.includes(chosenRow())));
  draw();
}

function followStatement() {
  // A call stays chosen while the marked instruction belongs to its helper.
  const {rowsOf, linked} = version(), chain = rowsOf[statementSlider.value];
  if (chain.length && !chain.includes(chosenRow())) rowSlider.value = linked.indexOf(chain[0]);
  draw();
}

function open(row) {
  const {linked, rowsOf} = version();
  rowSlider.max = Math.max(0, linked.length - 1);
  statementSlider.max = rowsOf.length - 1;
  rowSlider.value = Math.max(0, linked.indexOf(row));
  list();
  followRow();
}

function move(slider, value) {
  slider.value = value;
  slider.dispatchEvent(new Event("input", {bubbles: true}));
}

data.versions.forEach(prepare);
rowSlider.addEventListener("input", followRow);
statementSlider.addEventListener("input", followStatement);
alone.addEventListener("input", draw);
control("version")?.addEventListener("input", ({target}) => {
  // The same line, or the nearest one, in the other version.
  const other = data.versions[1 - target.value], row = other.linked[rowSlider.value], {rows, linked} = version();
  const distance = each => Math.abs(each - row) + (rows[each].text === other.rows[row]?.text ? 0 : rows.length);
  open(linked.toSorted((one, another) => distance(one) - distance(another))[0]);
});
python.addEventListener("click", ({target}) => {
  const line = target.closest("[data-row]");
  if (line) move(rowSlider, version().linked.indexOf(+line.dataset.row));
});
assembly.addEventListener("click", ({target}) => target.dataset.statement && move(statementSlider, target.dataset.statement));
for (const [pane, slider] of [[python, rowSlider], [assembly, statementSlider]]) {
  pane.tabIndex = 0;
  pane.addEventListener("keydown", event => {
    const step = {ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1, PageUp: -15, PageDown: 15, Home: -1e9, End: 1e9}[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const shown = pane === assembly && alone.checked && [...pane.children].filter(line => !line.hidden);
    if (!shown) return move(slider, Math.max(0, +slider.value + step));
    const next = shown.indexOf(pane.children[slider.value]) + step;
    move(slider, shown[Math.max(0, Math.min(shown.length - 1, next))].dataset.statement);
  });
}
root.querySelector(".kl-controls").hidden = false;
open(+rowSlider.dataset.opening);
// A notebook may add this output while it is out of sight, where nothing can scroll.
new ResizeObserver(draw).observe(python);
