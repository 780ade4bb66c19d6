// The search among the candidates. A bound holds whatever a mesh's axes are used for, so only their sizes must agree.
const DEGREE = /^(pp|dp|tp|cp|ep|m)\d*=(\d+)$/;
const clusterSize = product([...sizes.values()]);
const wordsOf = (text) => text.toLowerCase().replace(/\s*=\s*/g, "=").split(/[\s,]+/).filter(Boolean);

function meshIn(words) {
  const degrees = words.map((word) => word.match(DEGREE)).filter(Boolean).map(([, kind, size]) => ({ kind, size: +size }));
  const [ranks, data, experts] = ["pp", "dp", "ep"].map((wanted) => degrees.find(({ kind }) => kind === wanted));
  // In a recipe, the experts' degree is a part of the data's.
  if (data && experts && product(degrees.map(({ size }) => size)) > clusterSize) data.size /= experts.size;
  const unnamed = words.filter((word) => /^\d+(x\d+)+$/.test(word)).flatMap((word) => word.split("x").map(Number));
  const stage = [...degrees.filter((each) => each !== ranks).map(({ size }) => size), ...unnamed];
  return ranks || stage.length ? { ranks: ranks?.size, stage: stage.filter((size) => size !== 1) } : null;
}

function covers({ ranks, stage }, mesh) {
  if (stage === undefined) return false; // A plan's row, whose name says what its axes do.
  if (stage === "any") return mesh.stage.every(Number.isInteger) && (clusterSize / ranks) % product(mesh.stage) === 0;
  const left = stage.split("x").map(Number);
  return mesh.stage.every((size) => left.includes(size) && left.splice(left.indexOf(size), 1));
}

function says(row, words) {
  const text = [...row.cells].map((cell) => cell.textContent).join(" ");
  // So that pp=4 is not found in pp=48.
  return words.every((word) => (/\d$/.test(word) ? wordsOf(text).includes(word) : text.toLowerCase().includes(word)));
}

byId("find-candidate")?.addEventListener("input", ({ target }) => {
  const words = wordsOf(target.value);
  const [mesh, rows] = [meshIn(words), [...document.querySelectorAll("#candidates tbody tr")]];
  const spoken = words.filter((word) => word.match(DEGREE)?.[2] !== "1");
  for (const row of rows) {
    const isAsDeep = !mesh?.ranks || mesh.ranks === +row.dataset.ranks;
    row.hidden = !(isAsDeep && (says(row, spoken) || (mesh && covers(row.dataset, mesh))));
  }
  const count = rows.filter((row) => !row.hidden).length;
  byId("candidates-found").textContent = !words.length ? "" : count ? `${count} found` : "None is listed. To price any layout, give it to shardsat estimate --recipe.";
});
