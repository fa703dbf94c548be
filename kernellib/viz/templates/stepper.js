// The slider holds the current step. Buttons, keys and clicks move it, and all that is shown follows from it.
const stepper = root.querySelector(".kl-step"), slider = stepper.querySelector("input");
const part = name => stepper.querySelector(`.kl-step-${name}`);

unpack(data).then(recording => {
  const {steps, values, tiles, functions} = recording;
  const inspector = new Inspector(part("value"), tiles);
  const source = new Source(part("source"), recording, (number, line) => go(cycle(({at}) => at[0] === number && at[1] === line)));
  const rows = new Map();
  let shown = [], chosen;

  // A step lists only what it assigned. Its other variables are those of the last step in the same call.
  const scopes = [];
  for (const step of steps) {
    const isCall = step.kind === "call", before = isCall ? {variables: [], arguments: new Set(step.set.map(([name]) => name))} : scopes[step.calls.length];
    Object.assign(step, {variables: new Map([...before.variables, ...step.set]), arguments: before.arguments});
    step.waiting = scopes.slice(0, step.calls.length);
    step.depth = step.calls.length + step.iterations.length;
    scopes[step.calls.length] = step;
  }

  const now = () => +slider.value;
  const after = test => steps.findIndex((step, place) => place > now() && test(step));
  const before = test => steps.findLastIndex((step, place) => place < now() && test(step));
  const cycle = test => after(test) < 0 ? steps.findIndex(test) : after(test);
  const noDeeper = step => step.depth <= steps[now()].depth, shallower = step => step.depth < steps[now()].depth;
  // Each gives the step that it leads to, or -1.
  const actions = {
    back: () => now() - 1, into: () => after(() => true), first: () => 0, last: () => steps.length - 1,
    over: () => after(noDeeper), backOver: () => before(noDeeper), out: () => after(shallower), backOut: () => before(shallower),
    access: () => cycle(step => step.accesses.length), fault: () => cycle(step => step.isFault),
  };
  const keys = {
    ArrowLeft: "back", ArrowRight: "into", ArrowDown: "over", ArrowUp: "backOver", ShiftArrowDown: "out",
    ShiftArrowUp: "backOut", Home: "first", End: "last", a: "access", f: "fault",
  };

  function go(place) {
    if (place < 0) return;
    slider.value = place;
    slider.dispatchEvent(new Event("input", {bubbles: true}));
  }

  function variableRow(name, number, shortName = name) {
    const value = values[number], tile = tiles[value.tile], meant = tiles[value.meantTile];
    const [label, type] = [sceneElement("b", {}, shortName), sceneElement("small", {}, value.type)];
    const row = sceneElement("div", {class: "kl-step-variable", "data-name": name});
    row.classList.toggle("kl-step-wrapped", "meant" in value);
    row.classList.toggle("kl-step-outer", shortName !== name);
    row.addEventListener("click", () => choose(name));
    if (!tile) {
      row.append(sceneElement("span", {title: value.text}, label, value.text === shortName ? "" : ` = ${value.text}`), type);
      return row;
    }
    const canvas = sceneElement("canvas", {}), text = sceneElement("span", {}, value.text);
    paintTile(canvas, tile, meant, {width: 96, height: 30, cell: 12, thinnest: 12});
    canvas.addEventListener("pointermove", event =>
      text.textContent = describeLane("", value, tile, meant, tile.index(...laneUnder(event, canvas, tile))));
    canvas.addEventListener("pointerleave", () => text.textContent = value.text);
    row.classList.add("kl-step-is-tile");
    row.append(sceneElement("span", {}, label, " ", type), canvas, text);
    return row;
  }

  function showVariables(step) {
    const changed = new Set([...step.set, ...step.stored].map(([name]) => name)), pane = part("variables");
    const [given, assigned] = [true, false].map(wanted => [...step.variables].filter(([name]) => step.arguments.has(name) === wanted));
    const outer = step.waiting.map(({at, variables}) => {
      const caller = functions[at[0]].name;
      return [`In ${caller}, which waits`, [...variables].map(([name, number]) => [`${caller}: ${name}`, number, name])];
    });
    const own = [...given, ...assigned, ...step.stored];
    shown = [...outer.flatMap(([, variables]) => variables), ...own];
    const section = (title, variables) => variables.length ? [sceneElement("div", {class: "kl-step-section"}, title), ...variables.map(([name, number, shortName]) => {
      const key = `${name} ${number}`;
      if (!rows.has(key)) rows.set(key, variableRow(name, number, shortName));
      rows.get(key).classList.toggle("kl-step-changed", changed.has(name));
      return rows.get(key);
    })] : [];
    const sections = [
      ...outer, [`Arguments of ${functions[step.at[0]].name}`, given], ["Assigned so far", assigned], ["Written by this line", step.stored],
    ];
    pane.replaceChildren(...sections.flatMap(each => section(...each)));
    const marked = pane.querySelectorAll(".kl-step-changed");
    if (marked.length) reveal(pane, marked[0], marked[marked.length - 1], 22);
    else pane.scrollTop = pane.scrollHeight;

    // What went wrong matters most, then what has just changed. Otherwise the last tile stays in view.
    const hasTile = ([, number]) => "tile" in values[number], fresh = [...step.set, ...step.stored];
    const wrapped = step.isFault ? [...fresh, ...own.toReversed()].filter(([, number]) => "meant" in values[number]) : [];
    const kept = own.filter(variable => variable[0] === chosen && hasTile(variable));
    choose([...wrapped, ...fresh.filter(hasTile), ...kept, ...own.filter(hasTile).toReversed(), ...fresh][0]?.[0]);
  }

  function choose(name) {
    chosen = name;
    for (const row of part("variables").querySelectorAll("[data-name]")) row.ariaCurrent = row.dataset.name === name ? "true" : null;
    inspector.show(name, values[new Map(shown).get(name)]);
  }

  function accessPicture({title, lanes, scene}) {
    const picture = sceneElement("div", {}, `${lanes}. To stay small, the page leaves out this picture.`);
    if (scene) drawScene(picture, scene);
    return sceneElement("div", {}, sceneElement("div", {class: "kl-step-label"}, sceneElement("b", {}, title)), picture);
  }

  function show() {
    const step = steps[now()], count = `step ${(now() + 1).toLocaleString("en-US")} of ${steps.length.toLocaleString("en-US")}`;
    part("count").textContent = count;
    slider.ariaValueText = `${count}, line ${step.at[1]}`;
    for (const button of stepper.querySelectorAll("button")) button.ariaDisabled = actions[button.dataset.action]() < 0;
    const stack = [...step.calls, step.at].map(([number]) => functions[number].name).join(" › ");
    part("stack").textContent = part("stack").title = `${stack}, line ${step.at[1]}${step.iterations.length ? `, iteration ${step.iterations.join(" › ")}` : ""}`;
    part("headline").textContent = step.headline;
    part("headline").classList.toggle("kl-step-fault", step.isFault);
    part("remarks").textContent = step.remarks.join(" ");
    part("accesses").replaceChildren(...step.accesses.map(accessPicture));
    source.show(step);
    showVariables(step);
  }

  slider.addEventListener("input", show);
  for (const button of stepper.querySelectorAll("button")) button.addEventListener("click", () => go(actions[button.dataset.action]()));
  stepper.addEventListener("keydown", event => {
    const action = actions[keys[(event.shiftKey ? "Shift" : "") + event.key]];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    const move = event.target === part("variables") && {ArrowUp: -1, ArrowDown: 1}[event.key];
    if (!move) return go(action());
    choose(shown.at((shown.findIndex(([name]) => name === chosen) + move) % shown.length)?.[0]);
    const row = part("variables").querySelector("[aria-current]");
    if (row) reveal(part("variables"), row, row, 22);
  });

  // Steps that are too close to tell apart share one tick.
  const ticks = new Map();
  steps.forEach((step, place) => {
    const left = Math.round(400 * place / Math.max(1, steps.length - 1)) / 4;
    if (step.isFault || step.accesses.length) ticks.set(left, ticks.get(left) || step.isFault);
  });
  part("ticks").append(...[...ticks].map(([left, isFault]) => sceneElement("i", {class: isFault ? "kl-step-fault" : "", style: `left: ${left}%`})));
  // The panes keep one height, so that the page does not jump. A short kernel gets shorter ones.
  const wanted = 50 + Math.max(22 * functions[0].lines.length, 28 * steps.at(-1).variables.size);
  stepper.style.setProperty("--kl-pane", `${Math.max(220, Math.min(340, wanted))}px`);
  root.querySelector(".kl-step-first").remove();
  stepper.hidden = false;
  show();
  // JupyterLab may run this script before the output has a size, and a pane with no size cannot be scrolled.
  let width = stepper.clientWidth;
  new ResizeObserver(() => {
    if (width !== stepper.clientWidth) requestAnimationFrame(show);
    width = stepper.clientWidth;
  }).observe(stepper);
});
