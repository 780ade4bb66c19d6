// The tree of tensors. Folders are filled when first opened. It is one stop for Tab, and the arrow keys move inside it.
const tree = byId("tree");

function formatBytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${(count / 1024 ** power).toFixed(power && 2)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function makeTheStop(control) {
  tree.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  control?.setAttribute("tabindex", 0);
}

function choose(button) {
  tree.querySelector(".chosen")?.classList.remove("chosen");
  button.classList.add("chosen");
  makeTheStop(button);
  showPicture(button.tensor, button.copy);
}

function tensorRow(tensor, label) {
  const line = element("div", undefined, "row");
  line.append(element("span", tensor.maker ? `${label} = ${tensor.maker}` : label), element("span", tensor.type.text, "quiet"));
  line.firstChild.title = tensor.name;
  tensor.layouts.forEach((layout, copy) => {
    const cell = line.appendChild(layout ? element("button", layout.text) : element("span"));
    if (!layout) return;
    Object.assign(cell, { tensor, copy, tabIndex: -1, title: `${model.roles[copy]} ${layout.text}` });
    cell.dataset.label = model.roles[copy];
  });
  return line;
}

const newFolder = () => ({ folders: new Map(), entries: [], count: 0, bytes: 0 });
const root = newFolder();
for (const tensor of tensors) {
  let folder = root;
  for (const part of tensor.folders) {
    if (!folder.folders.has(part)) {
      folder.folders.set(part, newFolder());
      folder.entries.push(part);
    }
    folder = folder.folders.get(part);
    folder.count += 1;
    folder.bytes += tensor.type.bytes;
  }
  folder.entries.push(tensor);
}

// `opening` is the path to a row that should be in view.
function contents(folder, opening, depth) {
  const row = (tensor) => tensorRow(tensor, tensor.folders[0] === "parameters" ? tensor.name.split(".").slice(depth - 1).join(".") : tensor.name);
  return folder.entries.map((entry) => {
    if (typeof entry !== "string") return row(entry);
    let inner = folder.folders.get(entry);
    if (depth && inner.count === 1) {
      while (typeof inner.entries[0] === "string") inner = inner.folders.get(inner.entries[0]);
      return row(inner.entries[0]);
    }
    const details = element("details");
    const summary = details.appendChild(Object.assign(element("summary", entry), { tabIndex: -1 }));
    summary.append(element("span", `${counted(inner.count, "tensor")}, ${formatBytes(inner.bytes)} in all`, "quiet"));
    details.open = opening?.[depth] === entry;
    const path = details.open ? opening : null;
    const fill = () => details.open && details.children.length === 1 && details.append(...contents(inner, path, depth + 1));
    details.addEventListener("toggle", fill);
    fill();
    return details;
  });
}

// The largest of the weights that lie deepest is a fair first sight of the model.
const firstSight = tensors.reduce((best, each) => {
  const ahead = each.folders.length - best.folders.length || each.type.bytes - best.type.bytes;
  return each.folders[0] === best.folders[0] && ahead > 0 ? each : best;
});

function showWholeTree() {
  tree.replaceChildren(...contents(root, firstSight.folders, 0));
  choose([...tree.querySelectorAll("button")].find((each) => each.tensor === firstSight));
}

tree.addEventListener("focusin", ({ target }) => makeTheStop(target));
tree.addEventListener("click", ({ target }) => {
  if (!target.tensor) return;
  choose(target);
  picture.scrollIntoView({ block: "nearest" });
});
tree.addEventListener("keydown", (event) => {
  const [here, isFolder] = [event.target, event.target.matches("summary")];
  const isShown = (line) => !(line.matches("summary") ? line.parentNode : line).parentNode.closest("details:not([open])");
  const lines = [...tree.querySelectorAll("summary, .row")].filter(isShown);
  const controls = (line) => (line.matches("summary") ? [line] : [...line.querySelectorAll("button")]);
  const at = lines.indexOf(here.closest("summary, .row"));
  const [column, sideways] = [controls(lines[at]).indexOf(here), { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
  const next = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: lines.length - 1 }[event.key];
  if ((!sideways && next === undefined) || event.altKey || event.metaKey) return;
  event.preventDefault();
  if (sideways && isFolder) here.parentNode.open = sideways > 0;
  else if (sideways) controls(lines[at])[column + sideways]?.focus();
  else if (lines[next]) (controls(lines[next])[column] ?? controls(lines[next])[0]).focus();
});

byId("columns").append(...["tensor", "type", ...model.roles].map((text) => element("span", text)));
showWholeTree();
