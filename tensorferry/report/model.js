// The report's data as objects. contents.py describes the columns.

const report = JSON.parse(document.getElementById("data").textContent);
const result = report.result ?? {};

const rowsOf = (columns) => columns?.names.map((name, row) => ({ name, ...columns.forms[columns.form[row]] })) ?? [];
const tensors = rowsOf(report.contents?.tensors);
const sources = rowsOf(report.contents?.sources);
{
  let row = 0;
  tensors.forEach((tensor, index) => {
    tensor.from = (report.contents.links?.[index] ?? []).map((step) => sources[(row += step)]);
    for (const source of tensor.from) source.used = true;
  });
}

const bytesOf = (items) => sum(items, (tensor) => tensor.bytes);
const totalBytes = bytesOf(tensors);
const shapeOf = (tensor) => `(${tensor.shape.join(", ")})`;
const folded = (name) => name.replace(/(?<=^|[._/])\d+(?=[./]|$)/g, "*"); // like layers then share a name

// The groups of `items` with one key, the largest first.
function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, { key, items: [], bytes: 0 });
    groups.get(key).items.push(item);
    groups.get(key).bytes += item.bytes;
  }
  return [...groups.values()].sort((a, b) => b.bytes - a.bytes);
}

const dtypes = grouped(tensors, (tensor) => tensor.dtype);
const colourOf = (dtype) => colourAt(dtypes.findIndex((group) => group.key === dtype));

// Every word must be the dtype, or be in the name, a source's name or the sharding. A * stands for any text.
function matching(query) {
  const textsOf = (tensor) =>
    (tensor.texts ??= [tensor.name, tensor.sharding ?? "", ...tensor.from.map((source) => source.name)].map((text) =>
      text.toLowerCase(),
    ));
  const tests = query.toLowerCase().split(/\s+/).map((word) => {
    const parts = word.split("*");
    return (tensor) => tensor.dtype === word || textsOf(tensor).some((text) => holdsInOrder(text, parts));
  });
  return tensors.filter((tensor) => tests.every((test) => test(tensor)));
}

function holdsInOrder(text, parts) {
  let at = 0;
  for (const part of parts) {
    if ((at = text.indexOf(part, at)) < 0) return false;
    at += part.length;
  }
  return true;
}
