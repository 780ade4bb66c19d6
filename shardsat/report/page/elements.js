// Names come from users' files, so they are only ever set as text.
const byId = (id) => document.getElementById(id);
const model = JSON.parse(byId("data").textContent);
const tensors = model.rows.map(([name, folders, type, maker, rank, layouts]) => ({
  name, maker, rank,
  folders: model.folders[folders],
  type: model.types[type],
  layouts: layouts.map((each) => model.layouts[each]),
}));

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

const product = (numbers) => numbers.reduce((all, each) => all * each, 1);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
