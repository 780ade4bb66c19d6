"use strict";
// Names come from users' files, so they are only ever set as text.
const model = JSON.parse(document.getElementById("data").textContent);
const sizes = new Map(model.mesh);
const tree = document.getElementById("tree");
const MOST_MATCHES = 300;
const MOST_CELLS = 32;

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

// A grid of numbered blocks. A large one shows its first rows and columns.
function grid(rows, columns, blockAt, label) {
  const [high, wide] = [Math.min(rows, MOST_CELLS), Math.min(columns, MOST_CELLS)];
  const [height, width] = [Math.min(44, 168 / high), 288 / wide];
  const picture = drawn("svg", { viewBox: `0 0 288 ${high * height}`, role: "img", "aria-label": label });
  for (let row = 0; row < high; row++) {
    for (let column = 0; column < wide; column++) {
      const block = blockAt(row, column);
      const cell = drawn("rect", { x: column * width, y: row * height, width, height, "data-block": block });
      cell.style.fill = `hsl(${(215 + block * 137.5) % 360} 55% var(--lightness))`;
      picture.append(cell);
      if (height >= 14 && width >= 8 * String(block).length + 4) {
        const number = drawn("text", { x: (column + 0.5) * width, y: (row + 0.5) * height });
        number.textContent = block;
        picture.append(number);
      }
    }
  }
  const cut = high < rows || wide < columns ? ` (the first ${high} x ${wide} of ${rows} x ${columns})` : "";
  return [element("p", label + cut, "quiet"), picture];
}

function blockOn(layout, device) {
  const place = new Map();
  for (const [axis, size] of [...model.mesh].reverse()) {
    place.set(axis, device % size);
    device = Math.floor(device / size);
  }
  return layout.dims.flat().reduce((block, axis) => block * sizes.get(axis) + place.get(axis), 0);
}

function showPicture([name, , typeNumber, , layouts], role) {
  const [layout, type] = [model.layouts[layouts[role]], model.types[typeNumber]];
  const counts = layout.dims.map(pieces);
  const blocks = pieces(layout.dims.flat());
  const axes = model.mesh.map(([axis]) => axis);
  const across = counts.length ? counts.at(-1) : 1;
  const last = sizes.get(axes.at(-1));
  const local = type.shape.map((size, dim) => size / counts[dim]).join(", ");
  const copies = pieces(axes) / blocks / pieces(layout.partial);
  const facts = [`${blocks} block${blocks > 1 ? "s" : ""} of [${local}]`];
  if (layout.partial.length) facts.push(`each in ${pieces(layout.partial)} partial terms`);
  if (copies > 1) facts.push(`each on ${copies} devices`);
  const rowAxes = axes.length > 1 ? `${axes.slice(0, -1).join(", ")} down, ` : "";
  document.getElementById("picture").replaceChildren(
    element("h3", name),
    element("p", `${model.roles[role]} ${layout.text}: ${facts.join(", ")}`),
    ...grid(blocks / across, across, (row, column) => row * across + column, `The tensor, ${type.text}, last dim across`),
    ...grid(pieces(axes) / last, last, (row, column) => blockOn(layout, row * last + column), `The mesh: ${rowAxes}${axes.at(-1)} across`),
  );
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

function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return tree.replaceChildren(...contents(root, first[1], 0));
  const matches = model.rows.filter(([name, , type, maker, layouts]) => {
    const text = [name, maker, model.types[type].text, ...layouts.map((each) => model.layouts[each]?.text)].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const more = matches.length > MOST_MATCHES ? `, of which the first ${MOST_MATCHES} are shown` : "";
  const rows = matches.slice(0, MOST_MATCHES).map((row) => tensorRow(row, row[0]));
  return tree.replaceChildren(element("p", `${matches.length} found${more}`, "quiet"), ...rows);
}

document.getElementById("columns").append(...["tensor", "type", ...model.roles].map((text) => element("span", text)));
document.getElementById("search").addEventListener("input", (event) => search(event.target.value));
search("");
showPicture(first, 0);
