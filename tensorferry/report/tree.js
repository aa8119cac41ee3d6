// The tensor tree, and its search.

const MAX_LEVELS = 24;
const ROWS_IN_VIEW = 20;
const ROWS_FOUND = 200;
const SEPARATOR = tensors.some((tensor) => tensor.name.includes("/")) ? "/" : "."; // Hugging Face's names have dots
const naturally = new Intl.Collator("en", { numeric: true }).compare;

// A folder finds its children when it is first opened, so a search costs one pass over the names.
function childrenOf(folder) {
  if (folder.children) return folder.children;
  const endOf = (name, start) => (folder.depth < MAX_LEVELS ? name.indexOf(SEPARATOR, start) + 1 : 0) || name.length;
  const groups = grouped(folder.items, ({ name }) => name.slice(0, endOf(name, folder.start)));
  folder.children = groups.map(({ key, items, bytes }) => {
    const isLeaf = items.length === 1;
    let path = isLeaf ? items[0].name : key;
    while (!isLeaf) {
      const next = items[0].name.slice(0, endOf(items[0].name, path.length));
      if (next === path || !next.endsWith(SEPARATOR) || !items.every(({ name }) => name.startsWith(next))) break;
      path = next; // a run of folders with one child each shares a row
    }
    const depth = folder.depth + 1;
    return { label: path.slice(folder.start), start: path.length, depth, items, bytes, isLeaf };
  });
  return folder.children.sort((a, b) => naturally(a.label, b.label));
}

function rowsUnder(folder, rows = []) {
  for (const child of childrenOf(folder)) {
    rows.push(child);
    if (child.isOpen) rowsUnder(child, rows);
  }
  return rows;
}

// Open folders, the outermost first, for as long as there is room for their rows.
function unfold(root, room) {
  const queue = [root];
  for (const folder of queue) {
    if ((room <= 0 && folder !== root) || folder.depth > MAX_LEVELS) break;
    const children = childrenOf(folder);
    folder.isOpen = true;
    room -= children.length;
    for (const child of children) if (!child.isLeaf) queue.push(child);
  }
}

function describe(tensor) {
  const form = (each) => `${each.dtype} ${shapeOf(each)}`;
  return facts([
    ["Name", tensor.name],
    ["Type", `${form(tensor)}, ${tensor.kind}, ${count(tensor.bytes, "byte")}`],
    ["Sharding", tensor.sharding],
    ["Made from", tensor.from.map((source) => `${source.name}  ${form(source)}`).join("\n")],
  ]);
}

function tensorTree() {
  let root, chosen;
  const detail = h("div", { id: "chosen" });
  const status = h("span.dim", { role: "status" });
  const input = h("input", { type: "search", ariaLabel: "Search tensors", oninput: () => refresh() });
  input.placeholder = "Search names, sources, dtypes and shardings; * is any text";
  const hasShardings = tensors.some((tensor) => tensor.sharding);
  const beside = (tensor) => (hasShardings ? code(tensor.sharding ?? "") : tail(tensor.from[0]?.name ?? ""));

  const rows = list(ROWS_IN_VIEW, (node, index) => {
    const [tensor] = node.items;
    const colour = node.isLeaf ? colourOf(tensor.dtype) : "var(--line)";
    const onclick = () => {
      if (node.isLeaf) detail.replaceChildren(describe((chosen = tensor)));
      else node.isOpen = !node.isOpen;
      rows.show(rowsUnder(root), index);
    };
    const state = node.isLeaf ? { ariaCurrent: tensor === chosen || null } : { ariaExpanded: Boolean(node.isOpen) };
    const indent = { style: { paddingLeft: `${16 * (node.depth - 1)}px` }, title: visible(node.label) };
    return h(
      "button.row.tensor",
      { onclick, ...state },
      h("span", indent, h("span.twist", !node.isLeaf && (node.isOpen ? "▾" : "▸")), h("span.mono", node.label)),
      node.isLeaf ? h("span", dot(colour), tensor.dtype) : h("span.dim", count(node.items.length, "tensor")),
      code(node.isLeaf ? shapeOf(tensor) : ""),
      node.isLeaf ? beside(tensor) : h("span"),
      bar([[node.bytes, colour]], root.bytes),
      h("span.end", size(node.bytes)),
    );
  });

  function refresh(room = input.value ? ROWS_FOUND : ROWS_IN_VIEW) {
    const items = input.value.trim() ? matching(input.value) : tensors;
    root = { items, bytes: bytesOf(items), start: 0, depth: 0 };
    unfold(root, room);
    rows.show(rowsUnder(root));
    const some = items === tensors ? "" : `${number(items.length)} of `;
    status.textContent = `${some}${count(tensors.length, "tensor")}, ${size(root.bytes)}`;
  }

  refresh();
  const button = (label, room) => h("button", { onclick: () => refresh(room) }, label);
  const titles = ["Name", "Dtype", "Shape", hasShardings ? "Sharding" : sources.length > 0 && "From", ""];
  const element = card(
    "tensors",
    "Tensors",
    null,
    h("div.tools", input, status, button("Expand all", Infinity), button("Collapse", 0)),
    h("div.row.tensor.head", titles.map((title) => h("span", title)), h("span.end", "Size")),
    rows.element,
    detail,
  );

  function search(query) {
    input.value = query;
    refresh();
    element.scrollIntoView();
  }
  return { element, search };
}
