// The search for tensors. It reads names as the page prints them, and globs and layouts as pins do.
const MOST_MATCHES = 300;
const spelled = (layout) => layout.replace(/[\s'"]/g, "").replace(/\bNone\b/g, "-");
const copies = tensors.flatMap((tensor) =>
  tensor.layouts.flatMap((layout, role) => (layout ? [{ tensor, role, name: tensor.name + model.suffixes[role] }] : [])));

// Equal layers are printed as one name, like `layers.0-31.up` or `layers.{0,2-4}.up`.
function named(text) {
  const exact = copies.filter(({ name }) => name === text);
  if (exact.length) return exact;
  return [...text.matchAll(/\{[\d,-]+\}|\d+-\d+/g)].flatMap(({ 0: folded, index }) => {
    const [before, after] = [text.slice(0, index), text.slice(index + folded.length)];
    const ranges = (folded.match(/\d+(-\d+)?/g) ?? []).map((range) => range.split("-").map(Number));
    const isListed = (number) => /^\d+$/.test(number) && ranges.some(([from, to = from]) => from <= number && number <= to);
    return copies.filter(({ name }) => name.startsWith(before) && name.endsWith(after) && isListed(name.slice(before.length, name.length - after.length)));
  });
}

function globTest(glob) {
  const source = glob.replace(/\[(!?)([^\]]+)\]|[^\w]/g, (part, not, set) =>
    set ? `[${not ? "^" : ""}${set.replace(/[\\^]/g, "\\$&")}]` : ({ "*": ".*", "?": "." })[part] ?? `\\${part}`);
  try {
    const pattern = new RegExp(`^${source.replace(/(\.\*)+/g, ".*")}$`);
    return ({ name }) => pattern.test(name);
  } catch {
    return () => false; // A range such as [9-0].
  }
}

function wordsTest(text) {
  const words = text.toLowerCase().split(/\s+/);
  return ({ name, maker, type }) => words.every((word) => `${name} ${maker} ${type.text}`.toLowerCase().includes(word));
}

// Also returns the other roles in which the query would find something.
function matching(query) {
  const whole = named(query);
  if (whole.length) return [whole, []];
  const [, full, layout] = query.match(/^(.*?)(?:(?:^|\s*=\s*|\s+)(\[[^\]]*\](?:\s*\w+\(.*\))?))?$/s);
  const role = model.suffixes.findLastIndex((suffix) => full.endsWith(suffix));
  const text = full.slice(0, full.length - model.suffixes[role].length);
  const [exact, isGlob] = [new Set(named(text).map(({ tensor }) => tensor)), /[*?]|\.\[/.test(text)];
  const test = isGlob ? globTest(text) : wordsTest(text);
  const isAlike = (tensor) => (exact.size ? exact.has(tensor) : test(tensor) && !((isGlob || layout) && tensor.folders[0] === model.unpinned));
  const lying = copies.filter((each) => isAlike(each.tensor) && (!layout || spelled(each.tensor.layouts[each.role].text) === spelled(layout)));
  const others = model.suffixes.filter((_, at) => layout && !role && at && lying.some((each) => each.role === at));
  return [lying.filter((each) => each.role === role), others];
}

function search(query) {
  if (!query.trim()) return showWholeTree();
  const [found, others] = matching(query.trim());
  const more = found.length > MOST_MATCHES ? `, of which the first ${MOST_MATCHES} are shown` : "";
  const hint = others.length ? `. For other copies that lie so, put ${others.join(" or ")} before the layout` : "";
  const rows = found.slice(0, MOST_MATCHES).map(({ tensor }) => tensorRow(tensor, tensor.name));
  tree.replaceChildren(element("p", `${found.length} found${more}${hint}`, "quiet"), ...rows);
  if (rows.length) choose(rows[0].children[2 + found[0].role]);
  else picture.replaceChildren(element("p", "No tensor matches, so there is no picture.", "quiet"));
}

byId("search").addEventListener("input", ({ target }) => search(target.value));
for (const link of document.querySelectorAll("a.tensor")) {
  link.addEventListener("click", () => search((byId("search").value = link.textContent)));
}
