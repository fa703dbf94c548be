// Shows one variable in full: the whole tile in colour, the numbers around one lane, and that lane's exact value.
class Inspector {
  constructor(element, tiles) {
    const part = name => element.querySelector(`.kl-step-${name}`);
    Object.assign(this, {element, tiles, part, canvas: element.querySelector("canvas"), row: 0, column: 0});
    for (const kind of ["pointermove", "pointerdown"]) {
      this.canvas.addEventListener(kind, event => this.moveTo(...laneUnder(event, this.canvas, this.tile), true));
      part("numbers").addEventListener(kind, ({target: {dataset}}) => dataset.row && this.moveTo(+dataset.row, +dataset.column));
    }
    part("tile").addEventListener("keydown", event => this.press(event));
  }

  show(name, value) {
    const {part, element} = this, [tile, meant] = [value?.tile, value?.meantTile].map(number => this.tiles[number]);
    const isNewShape = String(tile?.kept) !== String(this.tile?.kept);
    Object.assign(this, {name, value, tile, meant});
    element.hidden = !value;
    if (!value) return;
    // Focus must not be lost when the next step has no tile to show.
    if (!tile && part("tile") === document.activeElement) element.closest(".kl-step").focus({preventScroll: true});
    part("tile").hidden = !tile;
    part("label").replaceChildren(sceneElement("b", {}, name), ` ${value.type}${tile ? `, ${value.text}` : ""}`);
    part("note").replaceChildren(...tile ? this.notes() : []);
    if (!tile) return part("readout").replaceChildren(`${name} = ${value.text}${value.meant ? `, meant to be ${value.meant}` : ""}`);
    const width = element.clientWidth || 300;
    paintTile(this.canvas, tile, meant, {width: Math.min(width - 2, 640), height: width > 600 ? 180 : 128, cell: 20, thinnest: 28});
    const letters = Math.max(...tile.range.map(end => tile.format(end, 4).length), tile.dtype.includes("float") ? 9 : 0,
      tile.dtype === "bool" ? 5 : String(tile.columns - 1).length);
    this.cellWidth = Math.ceil(letters * 6.7) + 9;
    // The numbers stand beside a narrow picture, and below a wide one.
    const pictureWidth = parseFloat(this.canvas.style.width) + 16, isBeside = tile.rows > 1 && width - pictureWidth > 3.6 * this.cellWidth;
    const room = width - (isBeside ? pictureWidth : 0) - (tile.rows > 1 ? this.rowLabel(tile.rows - 1).length * 6.7 + 10 : 0);
    this.shown = [Math.min(tile.rows, tile.rows <= 8 || isBeside ? 8 : 5), Math.max(1, Math.min(tile.columns, Math.floor(room / (this.cellWidth + 1))))];
    part("map").hidden = this.shown[0] === tile.rows && this.shown[1] === tile.columns;
    this.corner = isNewShape || !this.corner ? [0, 0] : this.corner;
    this.moveTo(...this.firstWrapped() ?? (isNewShape ? [0, 0] : [this.row, this.column]));
  }

  firstWrapped() {
    const {tile, meant} = this;
    for (let lane = 0; meant && lane < tile.rows * tile.columns; lane++) {
      const index = tile.index(0, lane);
      if (isWrappedAt(tile.at(index), meant, index)) return [Math.floor(lane / tile.columns), lane % tile.columns];
    }
  }

  notes() {
    const {tile, meant} = this, isOdd = test => tile.dtype.includes("float") && tile.elements.some(test);
    const keys = [
      ["positive", "True", tile.dtype === "bool"], ["positive", "positive", tile.dtype !== "bool" && tile.range[1] > 0],
      ["negative", "negative", tile.range[0] < 0 && !meant], ["wrapped", "wrapped", meant],
      ["infinite", "infinite", isOdd(each => Math.abs(each) === Infinity)], ["nan", "nan", isOdd(Number.isNaN)],
    ].filter(([, , occurs]) => occurs).map(([colour, text]) =>
      sceneElement("span", {}, sceneElement("i", {style: `background: rgb(${COLOURS[colour]})`}), text));
    const cut = `To stay small, the page keeps the first ${tile.kept.join(" x ")} of this tile. stepping.record has it all.`;
    return [...keys, ...tile.isCut ? [sceneElement("div", {}, cut)] : []];
  }

  press(event) {
    const {tile, row, column} = this, down = tile.rows > 1 ? [1, 0] : [0, Math.min(8, Math.ceil(tile.columns / 4))];
    const moves = {
      ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: down.map(each => -each), ArrowDown: down,
      PageUp: down.map(each => -8 * each), PageDown: down.map(each => 8 * each),
      Home: [-tile.rows, -tile.columns], End: [tile.rows, tile.columns],
    };
    if (!moves[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    const [rows, columns] = moves[event.key];
    this.moveTo(...tile.columns > 1 ? [row + rows, column + columns] : [row + (rows || columns), 0]);
  }

  rowLabel(row) {
    return this.tile.index(row, 0).filter((_, axis) => axis < this.tile.across).join(",");
  }

  moveTo(row, column, centres = false) {
    const {tile, meant, shown, part, canvas} = this, sizes = [tile.rows, tile.columns];
    const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
    const place = [this.row, this.column] = [row, column].map((at, axis) => clamp(at, 0, sizes[axis] - 1));
    const corner = this.corner = place.map((at, axis) => clamp(
      centres ? at - (shown[axis] >> 1) : clamp(this.corner[axis], at - shown[axis] + 1, at), 0, sizes[axis] - shown[axis]));
    part("readout").textContent = describeLane(this.name, this.value, tile, meant, tile.index(...place));
    const frame = (box, [top, left], [rows, columns]) => {
      const lane = top * tile.columns + left, x = lane % canvas.width;
      const shares = [x / canvas.width, Math.floor(lane / canvas.width) / canvas.height, Math.min(columns, canvas.width - x) / canvas.width, rows / canvas.height];
      ["left", "top", "width", "height"].forEach((side, axis) => box.style[side] = `${100 * shares[axis]}%`);
    };
    frame(part("window"), corner, shown);
    frame(part("cursor"), place, [1, 1]);
    this.drawNumbers();
  }

  drawNumbers() {
    const {tile, meant, shown, corner} = this, numbers = this.part("numbers");
    const [rows, columns] = shown.map((count, axis) => Array.from({length: count}, (_, place) => corner[axis] + place));
    const label = text => tile.rows > 1 ? [sceneElement("span", {}, text)] : [];
    const cell = (row, column) => {
      const index = tile.index(row, column), value = tile.at(index), isWrapped = isWrappedAt(value, meant, index);
      const [red, green, blue, depth] = tile.colour(value, isWrapped);
      // The colour is kept pale behind a number, for contrast in both themes.
      const attributes = {"data-row": row, "data-column": column, style: `background: rgba(${red},${green},${blue},${.04 + .36 * depth})`};
      if (row === this.row && column === this.column) attributes["aria-current"] = true;
      return sceneElement("span", isWrapped ? {...attributes, class: "kl-step-wrapped"} : attributes, tile.format(value, 4));
    };
    numbers.style.gridTemplateColumns = `${tile.rows > 1 ? "auto " : ""}repeat(${columns.length}, ${this.cellWidth}px)`;
    numbers.replaceChildren(...label(""), ...columns.map(column => sceneElement("span", {}, column)),
      ...rows.flatMap(row => [...label(this.rowLabel(row)), ...columns.map(column => cell(row, column))]));
  }
}

function describeLane(name, {tensor}, tile, meant, index) {
  const value = tile.at(index), exact = meant?.at(index);
  const say = (source, lane) => tensor ? `${tensor} ${lane < 0 ? "-" : "+"} ${source.format(lane < 0 ? -lane : lane)}` : source.format(lane);
  const bits = tile.dtype.startsWith("uint") ? ` = 0x${value.toString(16).padStart(tile.dtype.slice(4) / 4, "0")}` : "";
  return `${name}[${index.join(", ")}] = ${say(tile, value)}${bits}${isWrappedAt(value, meant, index) ? `, meant to be ${say(meant, exact)}` : ""}`;
}
