"use strict";
// Names come from users' files, so they are only ever set as text.
const model = JSON.parse(document.getElementById("data").textContent);
const sizes = new Map(model.mesh);
const tree = document.getElementById("tree");
const MOST_MATCHES = 300;
const MOST_ROWS = 128;
const MOST_COLUMNS = 32;

function element(tag, text, className) {
  const made = document.createElement(tag);
  if (text !== undefined) made.textContent = text;
  if (className) made.className = className;
  return made;
}

function drawn(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const pieces = (axes) => axes.reduce((count, axis) => count * sizes.get(axis), 1);

function formatBytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(2)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// ---- The picture of one layout

// A grid of numbered blocks, which scrolls. Of a very large one it shows the part with the cell `around`.
// With `isMesh`, the margins number the devices: a cell's is the sum of its row's and its column's.
function grid(rows, columns, blockAt, label, around, isMesh) {
  const [top, left] = [[Math.floor(around / columns), MOST_ROWS], [around % columns, MOST_COLUMNS]].map(([at, most]) => at - (at % most));
  const [high, wide] = [Math.min(rows - top, MOST_ROWS), Math.min(columns - left, MOST_COLUMNS)];
  const least = 7 * String(rows * columns - 1).length + 8;
  const [side, head] = isMesh ? [least, 14] : [0, 0];
  const [height, width] = [Math.max(15, Math.min(44, 168 / high)), Math.max(least, (280 - side) / wide)];
  const picture = drawn("svg", { width: side + wide * width, height: head + high * height, role: "img", "aria-label": label });
  const write = (text, x, y, className = "") => picture.appendChild(drawn("text", { x, y, class: className })).append(text);
  for (let row = 0; row < high; row++) {
    const y = head + row * height;
    if (isMesh) write((top + row) * columns, side / 2, y + height / 2, "quiet");
    for (let column = 0; column < wide; column++) {
      const [x, block] = [side + column * width, blockAt(top + row, left + column)];
      const cell = picture.appendChild(drawn("rect", { x, y, width, height, "data-block": block }));
      cell.style.fill = `hsl(${(215 + block * 137.5) % 360} 55% var(--lightness))`;
      write(block, x + width / 2, y + height / 2);
      if (isMesh && !row) write(`+${left + column}`, x + width / 2, head / 2, "quiet");
    }
  }
  const cut = high < rows || wide < columns ? ` (${high} x ${wide} of ${rows} x ${columns}, around the chosen device)` : "";
  const frame = element("div", undefined, "scroll");
  frame.append(picture);
  return [element("p", label + cut, "quiet"), frame];
}

function placeOf(device) {
  const place = new Map();
  for (const [axis, size] of [...model.mesh].reverse()) {
    place.set(axis, device % size);
    device = Math.floor(device / size);
  }
  return place;
}

const blockOn = (axes, place) => axes.reduce((block, axis) => block * sizes.get(axis) + place.get(axis), 0);

function showPicture([name, , typeNumber, , layouts], role) {
  const [layout, type] = [model.layouts[layouts[role]], model.types[typeNumber]];
  const counts = layout.dims.map(pieces);
  const blocks = pieces(layout.dims.flat());
  const axes = model.mesh.map(([axis]) => axis);
  const across = counts.length ? counts.at(-1) : 1;
  const last = sizes.get(axes.at(-1));
  const local = type.shape.map((size, dim) => size / counts[dim]);
  const copies = pieces(axes) / blocks / pieces(layout.partial);
  const facts = [`${blocks} block${blocks > 1 ? "s" : ""} of [${local.join(", ")}]`];
  if (layout.partial.length) facts.push(`each in ${pieces(layout.partial)} partial terms`);
  if (copies > 1) facts.push(`each on ${copies} devices`);
  const rowAxes = axes.length > 1 ? `${axes.slice(0, -1).join(", ")} down, ` : "";
  const heldBy = (device) => blockOn(layout.dims.flat(), placeOf(device));

  const [chooser, holding, grids] = [element("label", "Device "), element("p"), element("div")];
  const input = chooser.appendChild(Object.assign(element("input"), { type: "number", min: 0, max: pieces(axes) - 1, value: 0 }));
  function showDevice() {
    const device = Math.min(Math.max(0, Math.floor(+input.value)), pieces(axes) - 1);
    const place = placeOf(device);
    const spans = layout.dims.map((own, dim) => `${blockOn(own, place) * local[dim]}:${(blockOn(own, place) + 1) * local[dim]}`);
    holding.textContent = `At ${axes.map((axis) => `${axis}=${place.get(axis)}`).join(", ")}, it holds block ${heldBy(device)}: [${spans.join(", ")}]`;
    grids.replaceChildren(
      ...grid(blocks / across, across, (row, column) => row * across + column, `The tensor, ${type.text}, last dim across`, heldBy(device)),
      ...grid(pieces(axes) / last, last, (row, column) => heldBy(row * last + column), `Each device's block: ${rowAxes}${axes.at(-1)} across`, device, true),
    );
  }
  input.addEventListener("input", showDevice);
  showDevice();
  const heading = [element("h3", name), element("p", `${model.roles[role]} ${layout.text}: ${facts.join(", ")}`)];
  document.getElementById("picture").replaceChildren(...heading, chooser, holding, grids);
}

// ---- The tree, whose folders are filled when they are first opened

function tensorRow(row, label) {
  const [name, , type, maker, layouts] = row;
  const line = element("div", undefined, "row");
  line.append(element("span", maker ? `${label} = ${maker}` : label), element("span", model.types[type].text, "quiet"));
  line.firstChild.title = name;
  layouts.forEach((layout, role) => {
    const cell = element(layout === null ? "span" : "button", layout === null ? "" : model.layouts[layout].text);
    if (layout !== null) {
      cell.title = `${model.roles[role]} ${cell.textContent}`;
      cell.addEventListener("click", () => {
        tree.querySelector(".chosen")?.classList.remove("chosen");
        cell.classList.add("chosen");
        showPicture(row, role);
      });
    }
    line.append(cell);
  });
  return line;
}

const newFolder = () => ({ folders: new Map(), entries: [], count: 0, bytes: 0 });
const root = newFolder();
for (const row of model.rows) {
  let folder = root;
  for (const part of row[1]) {
    if (!folder.folders.has(part)) {
      folder.folders.set(part, newFolder());
      folder.entries.push(part);
    }
    folder = folder.folders.get(part);
    folder.count += 1;
    folder.bytes += model.types[row[2]].bytes;
  }
  folder.entries.push(row);
}

// `opening` is the path to a row that should be in view.
function contents(folder, opening, depth) {
  return folder.entries.map((entry) => {
    if (typeof entry !== "string") return tensorRow(entry, entry[1][0] === "parameters" ? entry[0].split(".").at(-1) : entry[0]);
    let [inner, label] = [folder.folders.get(entry), entry];
    if (depth && inner.count === 1) {
      while (typeof inner.entries[0] === "string") inner = inner.folders.get(inner.entries[0]);
      const [row] = inner.entries;
      return tensorRow(row, row[1][0] === "parameters" ? row[0].split(".").slice(depth - 1).join(".") : row[0]);
    }
    const details = element("details");
    const summary = element("summary", label);
    summary.append(element("span", `${inner.count} tensor${inner.count > 1 ? "s" : ""}, ${formatBytes(inner.bytes)}`, "quiet"));
    details.append(summary);
    const onPath = opening?.[depth] === entry;
    const fill = () => details.children.length === 1 && details.append(...contents(inner, onPath ? opening : null, depth + 1));
    details.addEventListener("toggle", fill);
    if (onPath) {
      details.open = true;
      fill();
    }
    return details;
  });
}

// The largest of the tensors that lie deepest is a fair first sight of the model.
const first = model.rows.reduce((best, row) => {
  const [own, other] = [row, best].map((each) => [each[1].length, model.types[each[2]].bytes]);
  return own[0] > other[0] || (own[0] === other[0] && own[1] > other[1]) ? row : best;
});

// ---- The search, which reads names and layouts as pins do

const SUFFIXES = ["", ":grad", ":optimizer", ":saved"];
const spelled = (layout) => layout.replace(/[\s'"]/g, "").replace(/\bNone\b/g, "-");

function globTest(glob) {
  const source = glob.replace(/\[(!?)([^\]]+)\]|[^\w]/g, (part, not, set) =>
    set ? `[${not ? "^" : ""}${set.replace(/[\\^]/g, "\\$&")}]` : ({ "*": ".*", "?": "." })[part] ?? `\\${part}`);
  try {
    const pattern = new RegExp(`^${source.replace(/(\.\*)+/g, ".*")}$`);
    return ([name]) => pattern.test(name);
  } catch {
    return () => false; // A range such as [9-0].
  }
}

function wordsTest(text) {
  const words = text.toLowerCase().split(/\s+/);
  return ([name, , type, maker]) => words.every((word) => `${name} ${maker} ${model.types[type].text}`.toLowerCase().includes(word));
}

function search(query) {
  if (!query.trim()) return tree.replaceChildren(...contents(root, first[1], 0));
  const [, named, layout] = query.trim().match(/^(.*?)(?:(?:^|\s*=\s*|\s+)(\[[^\]]*\](?:\s*\w+\(.*\))?))?$/);
  const role = Math.max(0, SUFFIXES.findLastIndex((suffix) => named.endsWith(suffix)));
  const text = named.slice(0, named.length - SUFFIXES[role].length);
  const isExact = model.rows.some(([name]) => name === text);
  const isGlob = /[*?]|\.\[/.test(text);
  const test = isExact ? ([name]) => name === text : isGlob ? globTest(text) : wordsTest(text);
  const lies = (row, at) => row[4][at] !== null && (!layout || spelled(model.layouts[row[4][at]].text) === spelled(layout));
  const alike = model.rows.filter(test);
  const found = alike.filter((row) => lies(row, role));
  const more = found.length > MOST_MATCHES ? `, of which the first ${MOST_MATCHES} are shown` : "";
  const others = SUFFIXES.filter((suffix, at) => layout && !role && at && alike.some((row) => lies(row, at)));
  const hint = others.length ? `. For other copies that lie so, put ${others.join(" or ")} before the layout` : "";
  const rows = found.slice(0, MOST_MATCHES).map((row) => tensorRow(row, row[0]));
  tree.replaceChildren(element("p", `${found.length} found${more}${hint}`, "quiet"), ...rows);
  return rows[0]?.children[2 + role].click();
}

document.getElementById("columns").append(...["tensor", "type", ...model.roles].map((text) => element("span", text)));
document.getElementById("search").addEventListener("input", (event) => search(event.target.value));
search("");
showPicture(first, 0);
