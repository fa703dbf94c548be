// The kernel's source. A helper that is running opens below the line that called it.
class Source {
  constructor(element, {functions, steps}, runTo) {
    Object.assign(this, {element, functions});
    // Each line of a statement that ran leads to that statement.
    this.statements = functions.map(() => new Map());
    for (const {at: [number, first, last], isFault} of steps) {
      const statement = this.statements[number].get(first) ?? {first, last};
      statement.isFault ||= isFault;
      for (let line = first; line <= last; line++) this.statements[number].set(line, statement);
    }
    element.addEventListener("click", ({target}) => {
      const runs = target.closest("[data-runs]")?.dataset.runs;
      if (runs && getSelection().isCollapsed) runTo(...runs.split(":").map(Number));
    });
  }

  list(calls, innermost) {
    const [number, callLine] = calls[0] ?? [innermost], {firstLine, lines} = this.functions[number];
    return lines.flatMap((tokens, place) => {
      const line = firstLine + place, statement = this.statements[number].get(line);
      const indent = tokens.map(([, text]) => text).join("").search(/\S|$/) + 4;
      const code = tokens.map(([kind, text]) => kind ? sceneElement("span", {class: `kl-step-${kind}`}, text) : text);
      const row = sceneElement("div", {class: "kl-step-line", style: `--indent: ${indent}ch`}, sceneElement("span", {}, line), sceneElement("span", {}, ...code));
      if (!statement) return [row];
      row.dataset.runs = `${number}:${statement.first}`;
      row.classList.toggle("kl-step-fault", statement.isFault);
      row.classList.toggle("kl-step-waiting", statement.first === callLine);
      if (statement.first !== callLine || line !== statement.last) return [row];
      return [row, sceneElement("div", {class: "kl-step-helper"}, ...this.list(calls.slice(1), innermost))];
    });
  }

  show({calls, at: [number, line]}) {
    const {element} = this, key = `${calls} ${number}`;
    if (key !== this.key) element.replaceChildren(...this.list(calls, number));
    this.key = key;
    for (const row of element.querySelectorAll("[aria-current]")) row.removeAttribute("aria-current");
    const rows = [...element.querySelectorAll(`[data-runs="${number}:${line}"]`)];
    for (const row of rows) row.setAttribute("aria-current", "step");
    reveal(element, rows[0], rows.at(-1), 44);
  }
}

// Unlike scrollIntoView, this leaves the page where it is. After a jump, the rows come to the middle of the pane.
function reveal(pane, first, last, margin) {
  const top = first.offsetTop - margin, bottom = last.offsetTop + last.offsetHeight + margin - pane.clientHeight;
  const nearest = Math.min(top, Math.max(pane.scrollTop, bottom));
  pane.scrollTop = Math.abs(nearest - pane.scrollTop) > pane.clientHeight / 2 ? Math.min(top, (top + bottom) / 2) : nearest;
}
