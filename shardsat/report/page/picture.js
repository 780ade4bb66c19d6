// The picture of one layout: the tensor's blocks, and the block that each device of its stage holds.
const MOST_ROWS = 128;
const MOST_COLUMNS = 32;
const picture = byId("picture");
const sizes = new Map(model.mesh);
const stageAxes = [...sizes.keys()].filter((axis) => axis !== model.pipeline);
const pieces = (axes) => product(axes.map((axis) => sizes.get(axis)));
const blockOn = (axes, place) => axes.reduce((block, axis) => block * sizes.get(axis) + place.get(axis), 0);

function placeOf(device) {
  const place = new Map();
  for (const axis of [...stageAxes].reverse()) {
    place.set(axis, device % sizes.get(axis));
    device = Math.floor(device / sizes.get(axis));
  }
  return place;
}

// A grid of numbered blocks, which scrolls. Of a very large one it shows the part with the `marked` cell.
// With `isMesh`, the margins number the devices: a cell's is the sum of its row's and its column's.
function grid(rows, columns, blockAt, label, marked, isMesh) {
  const [top, left] = [[Math.floor(marked / columns), MOST_ROWS], [marked % columns, MOST_COLUMNS]].map(([at, most]) => at - (at % most));
  const [high, wide] = [Math.min(rows - top, MOST_ROWS), Math.min(columns - left, MOST_COLUMNS)];
  const least = 7 * String(rows * columns - 1).length + 10;
  const [side, head] = isMesh ? [least, 16] : [0, 0];
  const [height, width] = [Math.max(17, Math.min(40, 120 / high)), Math.max(least, (250 - side) / wide)];
  const svg = drawn("svg", { width: side + wide * width, height: head + high * height, role: "img", "aria-label": label });
  const write = (text, x, y, className = "") => svg.appendChild(drawn("text", { x, y, class: className })).append(text);
  for (let row = 0; row < high; row++) {
    const y = head + row * height;
    if (isMesh) write((top + row) * columns, side / 2, y + height / 2, "quiet");
    for (let column = 0; column < wide; column++) {
      const [x, cell] = [side + column * width, (top + row) * columns + left + column];
      const isMarked = cell === marked;
      const box = { x: x + isMarked, y: y + isMarked, width: width - 2 * isMarked, height: height - 2 * isMarked };
      const rect = svg.appendChild(drawn("rect", { ...box, "data-block": blockAt(cell), class: isMarked ? "marked" : "" }));
      rect.style.fill = `hsl(${(215 + blockAt(cell) * 137.5) % 360} 55% var(--lightness))`;
      write(blockAt(cell), x + width / 2, y + height / 2);
      if (isMesh && !row) write(`+${left + column}`, x + width / 2, head / 2, "quiet");
    }
  }
  const cut = high < rows || wide < columns ? ` (${high} x ${wide} of ${rows} x ${columns}, around the chosen device)` : "";
  const frame = element("div", undefined, "scroll");
  frame.append(svg);
  return [element("p", label + cut, "quiet"), frame];
}

function scrollToMark(frame) {
  const { x, y } = frame.querySelector(".marked");
  frame.scrollTo(x.baseVal.value - frame.clientWidth / 2, y.baseVal.value - frame.clientHeight / 2);
}

function showPicture({ name, type, rank, layouts }, role) {
  const layout = layouts[role];
  const counts = layout.dims.map(pieces);
  const [blocks, devices] = [product(counts), pieces(stageAxes)];
  const [across, last] = [counts.at(-1) ?? 1, sizes.get(stageAxes.at(-1)) ?? 1];
  const local = type.shape.map((size, dim) => size / counts[dim]);
  const copies = devices / blocks / pieces(layout.partial);
  const facts = [`${counted(blocks, "block")} of [${local.join(", ")}]`];
  if (layout.partial.length) facts.push(`each in ${pieces(layout.partial)} partial terms`);
  if (copies > 1) facts.push(`each on ${copies} devices`);
  const directions = [[stageAxes.slice(0, -1), "down"], [stageAxes.slice(-1), "across"]]
    .filter(([axes]) => axes.length).map(([axes, way]) => `, ${axes.join(" and ")} ${way}`).join("");
  const heldBy = (device) => blockOn(layout.dims.flat(), placeOf(device));

  const [chooser, holding, grids] = [element("label", model.pipeline ? "That rank's device " : "Device "), element("p"), element("div")];
  const input = chooser.appendChild(Object.assign(element("input"), { type: "number", min: 0, max: devices - 1, value: 0 }));
  function showDevice() {
    const device = Math.min(Math.max(0, Math.floor(+input.value)), devices - 1);
    const place = placeOf(device).set(model.pipeline, rank);
    const spans = layout.dims.map((own, dim) => `${blockOn(own, place) * local[dim]}:${(blockOn(own, place) + 1) * local[dim]}`);
    const where = model.mesh.map(([axis]) => `${axis}=${place.get(axis)}`).join(", ");
    holding.textContent = `At ${where}, it holds block ${heldBy(device)}: [${spans.join(", ")}]`;
    grids.replaceChildren(
      ...grid(blocks / across, across, (block) => block, `The tensor, [${type.shape.join(", ")}], last dim across`, heldBy(device)),
      ...grid(devices / last, last, heldBy, `Each device's block${directions}`, device, true),
    );
    grids.querySelectorAll(".scroll").forEach(scrollToMark);
  }
  input.addEventListener("input", showDevice);
  picture.replaceChildren(
    element("h3", name + model.suffixes[role]),
    element("p", `${model.roles[role]} ${layout.text}: ${facts.join(", ")}`),
    ...(model.pipeline ? [element("p", `It is on rank ${rank} of the pipeline.`)] : []),
    chooser, holding, grids,
  );
  showDevice();
}
