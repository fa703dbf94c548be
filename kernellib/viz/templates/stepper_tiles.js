// Unpacks what _tile_packing.py packed, and paints tiles. A 64-bit integer stays a BigInt, so that it is exact.
const TYPED_ARRAYS = {
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array, int32: Int32Array,
  uint32: Uint32Array, int64: BigInt64Array, uint64: BigUint64Array, float32: Float32Array, float64: Float64Array,
};
const COLOURS = {positive: [0, 114, 178], negative: [213, 94, 0], wrapped: [204, 121, 167], infinite: [123, 135, 148], nan: [230, 159, 0]};
const product = sizes => sizes.reduce((total, size) => total * size, 1);

async function unpack({packed, headerBytes}) {
  const compressed = Uint8Array.from(atob(packed), letter => letter.charCodeAt(0));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const contents = JSON.parse(new TextDecoder().decode(bytes.subarray(0, headerBytes)));
  let start = headerBytes;
  contents.tiles = contents.tiles.map(([dtype, shape, kept, stored]) => {
    const length = product(stored) * TYPED_ARRAYS[dtype].BYTES_PER_ELEMENT;
    return new Tile(dtype, shape, kept, stored, bytes.subarray(start, start += length));
  });
  return contents;
}

// Every tile is shown as a matrix. Its last axis of more than one lane runs across, and the others run down.
class Tile {
  constructor(dtype, shape, kept, stored, bytes) {
    Object.assign(this, {dtype, shape, kept, stored, bytes});
    this.across = shape.length <= 2 ? shape.length - 1 : Math.max(0, shape.findLastIndex(size => size > 1));
    this.columns = kept[this.across];
    this.rows = product(kept) / this.columns;
    this.isCut = product(kept) < product(shape);
  }

  get elements() {
    if (this.decoded) return this.decoded;
    const elements = new TYPED_ARRAYS[this.dtype](product(this.stored)), width = elements.BYTES_PER_ELEMENT;
    const target = new Uint8Array(elements.buffer);
    this.bytes.forEach((byte, place) => target[place % elements.length * width + Math.floor(place / elements.length)] = byte);
    if (this.dtype.includes("int")) for (let place = 1; place < elements.length; place++) elements[place] += elements[place - 1];
    return this.decoded = elements;
  }

  index(row, column) {
    const index = [];
    for (let axis = this.kept.length - 1, rest = row * this.columns + column; axis >= 0; axis--) {
      index[axis] = rest % this.kept[axis];
      rest = Math.floor(rest / this.kept[axis]);
    }
    return index;
  }

  // Undefined beyond the corner that the page keeps.
  at(index) {
    if (index.some((place, axis) => place >= this.kept[axis])) return undefined;
    return this.elements[index.reduce((flat, place, axis) => flat * this.stored[axis] + place % this.stored[axis], 0)];
  }

  format(value, digits) {
    if (this.dtype === "bool") return value ? "True" : "False";
    if (this.dtype.includes("int")) return value.toLocaleString("en-US");
    if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
    // Without `digits`, it takes the fewest that give this very number back.
    const round = this.dtype === "float32" ? Math.fround : Number;
    for (let fewest = 1; !digits; fewest++) if (round(+value.toPrecision(fewest)) === value) digits = fewest;
    const rounded = +value.toPrecision(digits), size = Math.abs(rounded);
    return size && (size < 1e-3 || size >= 1e7) ? rounded.toExponential() : Object.is(value, -0) ? "-0" : String(rounded);
  }

  get range() {
    if (this.limits) return this.limits;
    let low = Infinity, high = -Infinity;
    for (const element of this.elements) {
      if (Number.isFinite(Number(element))) [low, high] = [element < low ? element : low, element > high ? element : high];
    }
    return this.limits = [low, high];
  }

  // Blue is positive and orange negative, and deeper is larger. Offsets differ only in their last digits, so integers
  // of one sign are shaded from the smallest of them and not from zero.
  colour(value, isWrapped) {
    if (isWrapped) return [...COLOURS.wrapped, 1];
    if (this.dtype === "bool") return value ? [...COLOURS.positive, .85] : [...COLOURS.infinite, .15];
    const number = Number(value), [low, high] = this.range;
    if (!Number.isFinite(number)) return Number.isNaN(number) ? [...COLOURS.nan, 1] : [...COLOURS.infinite, .8];
    const hue = number < 0 ? COLOURS.negative : COLOURS.positive;
    if (low === high) return [...hue, number ? .45 : .04];
    if (this.dtype.includes("int") && (low > 0 || high < 0)) {
      return [...hue, .15 + .85 * Number(low > 0 ? value - low : high - value) / Number(high - low)];
    }
    return [...hue, .04 + .96 * Math.abs(number) / Math.max(Math.abs(Number(low)), Math.abs(Number(high)))];
  }
}

// One pixel of the canvas is one lane. A long row is folded.
function paintTile(canvas, tile, meant, {width, height, cell, thinnest}) {
  const columns = tile.rows === 1 && tile.columns > 256 ? Math.min(512, 2 ** Math.ceil(Math.log2(tile.columns) / 2 + 1)) : tile.columns;
  const rows = tile.rows * tile.columns / columns, image = new ImageData(columns, rows);
  for (let lane = 0; lane < rows * columns; lane++) {
    const index = tile.index(0, lane), value = tile.at(index);
    const [red, green, blue, depth] = tile.colour(value, isWrappedAt(value, meant, index));
    image.data.set([red, green, blue, 255 * depth], 4 * lane);
  }
  Object.assign(canvas, {width: columns, height: rows}).getContext("2d").putImageData(image, 0, 0);
  const side = Math.min(cell, width / columns, height / rows);
  const stretched = (count, most) => `${Math.min(most, Math.max(count * side, Math.min(thinnest, count * cell)))}px`;
  Object.assign(canvas.style, {width: stretched(columns, width), height: stretched(rows, height)});
}

function isWrappedAt(value, meant, index) {
  const exact = meant?.at(index);
  return exact !== undefined && BigInt(exact) !== BigInt(value);
}

function laneUnder({clientX, clientY}, canvas, tile) {
  const box = canvas.getBoundingClientRect();
  const along = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  const lane = along((clientY - box.top) / box.height, canvas.height) * canvas.width + along((clientX - box.left) / box.width, canvas.width);
  return [Math.floor(lane / tile.columns), lane % tile.columns];
}
