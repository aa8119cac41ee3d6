// The page's sections. Each is left out when the report has nothing for it.

const CHART_ROWS = 12;
const TITLES = { gate: "Verify", check: "Verify", pointer: "Publish" };
const SHOWN_ABOVE = new Set([
  ...["uri", "step", "item", "tensors", "bytes", "seconds", "skipped", "notes", "left_out", "kept", "removed"],
  ...["ok", "failures", "checksums", "non_finite", "reference", "check", "validation"],
]);
const title = TITLES[report.stage] ?? report.stage?.replace(/./, (first) => first.toUpperCase()) ?? report.task.task_id;
const tree = tensors.length > 0 && tensorTree();
const searchRow = (kind, query, ...cells) => h(`button.row.${kind}`, { onclick: () => tree.search(query) }, cells);

const phases = Object.entries(report.phases ?? {}).filter(([, seconds]) => seconds >= 0.0005);
const stageSeconds = sum(phases, ([, seconds]) => seconds);
if (phases.length && report.task?.seconds > stageSeconds) {
  phases.unshift(["Airflow and the pool", report.task.seconds - stageSeconds]);
}
const totalSeconds = report.task?.seconds ?? stageSeconds;

function header() {
  const { task } = report;
  const state = task?.state === "done" && result.skipped ? "already done" : task?.state;
  const place = ["step", "item"].filter((key) => result[key] != null).map((key) => `${key} ${result[key]}`);
  const names = task ? [task.dag_id, task.task_id + (task.map_index >= 0 ? `[${task.map_index}]` : "")] : [];
  document.title = `${title} · Tensorferry report`;
  return h(
    "header",
    h("div.dim", ["Tensorferry report", ...names].join(" · ")),
    h("h1", title, state && h(`span.pill.${state === "failed" ? "bad" : "good"}`, { id: "state" }, state)),
    result.uri && h("p", code(result.uri), h("span.dim", [report.format, ...place].map((it) => it && ` · ${it}`))),
  );
}

// What was checked: {ok, sentences, rows}, where a row is a name and what is wrong with it.
function verification() {
  const { non_finite: nonFinite, diff } = report;
  const rows = Object.entries(nonFinite ?? {}).map(([name, { nan, inf }]) => [
    name,
    `${number(nan)} NaN, ${number(inf)} infinite`,
  ]);
  const sentences = [];
  if (nonFinite && "checksums" in result) {
    const how = result.checksums ? "every checksum matched" : "this format has no checksums of ours";
    sentences.push(`${count(result.tensors, "tensor")} (${size(result.bytes)}) read whole: ${how}.`);
    sentences.push(`NaN or infinity is in ${rows.length ? count(rows.length, "tensor") : "no tensor"}.`);
  }
  if (diff) {
    for (const [name, found] of Object.entries(diff.different)) {
      const gap = found.count ? `, by up to ${found.max_difference?.toPrecision(3) ?? "infinity"}` : "";
      rows.push([name, `differs in ${found.reason}${gap}`]);
    }
    for (const name of diff.only_in_a) rows.push([name, "is not in the reference"]);
    for (const name of diff.only_in_b) rows.push([name, "is only in the reference"]);
    sentences.push(`It ${diff.same ? "matches" : "differs from"} ${diff.b.uri}.`);
  }
  if ("check" in result) sentences.push(`Your check returned ${JSON.stringify(result.check)}.`);
  if (result.validation) {
    const { examples, platform, max_difference: gap } = result.validation;
    const within = `${count(examples, "example")} (${platform}), to within ${Number(gap.toPrecision(3))}`;
    sentences.push(`The export matched its function on ${within}.`);
  }
  const hasFailed = title === "Verify" && report.task?.state === "failed";
  if (hasFailed) sentences.push("It did not pass, for the reason above.");
  return { ok: !hasFailed && result.ok !== false && diff?.same !== false, sentences, rows };
}

function verificationCard({ sentences, rows }) {
  const problems = list(8, ([name, text]) => h("div.row.noted", tail(name), h("span.bad", text))).show(rows);
  return sentences.length > 0 && card("verification", "Verification", null, h("p", sentences.join(" ")), problems);
}

function tiles({ ok, sentences }) {
  const tile = (label, value, tone = "") => h("div.tile", h("span.dim", label), h(`b${tone}`, value));
  const values = sum(tensors, (tensor) => tensor.shape.reduce((product, length) => product * length, 1));
  const verdict = !sentences.length ? ["Not run here", ".dim"] : ok ? ["Passed", ".good"] : ["Failed", ".bad"];
  return h(
    "div.tiles",
    tree && tile("Tensors", number(tensors.length)),
    tree && tile("Values", scaled(values, ["", " thousand", " million", " billion", " trillion"])),
    tree && tile("Size", size(totalBytes)),
    totalSeconds > 0 && tile("Time", duration(totalSeconds)),
    (tree || sentences.length > 0) && tile("Verification", ...verdict),
  );
}

function sizes() {
  const groups = grouped(tensors, (tensor) => folded(tensor.name));
  const rest = groups.splice(CHART_ROWS).flatMap((group) => group.items);
  const row = ({ key, items, bytes }) => {
    const label = items.length === 1 ? items[0].name : key;
    const parts = grouped(items, (tensor) => tensor.dtype).map((group) => [group.bytes, colourOf(group.key)]);
    return searchRow("charted", label, tail(label), bar(parts, groups[0].bytes), h("span.end", size(bytes)));
  };
  const others = [h("span", count(rest.length, "other tensor")), h("span"), h("span.end", size(bytesOf(rest)))];
  const lastRow = rest.length > 0 && h("div.row.charted.dim", others);
  return card("sizes", "Sizes", "like layers are added up", groups.map(row), lastRow);
}

function shares(id, title, groups) {
  const row = ({ key, items, bytes }, index) => {
    const cells = [h("span", { title: key }, dot(colourAt(index)), key), h("span.dim", count(items.length, "tensor"))];
    return searchRow("keyed", key, ...cells, h("span.end", size(bytes)));
  };
  const parts = groups.slice(0, 50).map((group, index) => [group.bytes, colourAt(index)]);
  return groups.length > 0 && card(id, title, null, bar(parts, totalBytes, ".whole"), list(6, row).show(groups));
}

function time() {
  const row = ([name, seconds], index) => {
    const share = h("span.dim", `${Math.round((100 * seconds) / (totalSeconds || 1))}%`);
    return h("div.row.keyed", h("span", dot(colourAt(index)), name), share, h("span.end", duration(seconds)));
  };
  const whole = bar(phases.map(([, seconds], index) => [seconds, colourAt(index)]), totalSeconds, ".whole");
  return phases.length > 0 && card("time", "Where the time went", null, whole, phases.map(row));
}

function changes() {
  const times = (items) => h("span.dim.end", items.length > 1 && `× ${number(items.length)}`);
  const nameOf = (items, pick = (tensor) => tensor) => {
    const { name } = pick(items[0]);
    return items.every((each) => pick(each).name === name) ? name : folded(name);
  };
  const derived = tensors.filter((tensor) => tensor.from.length);
  const origin = (tensor) => tensor.from[0];
  const kinds = [
    {
      title: "Renamed",
      items: derived.filter((tensor) => origin(tensor).name !== tensor.name),
      key: (tensor) => `${folded(origin(tensor).name)}\0${folded(tensor.name)}`,
      row: (items) => {
        const more = items[0].from.length > 1 ? ` and ${number(items[0].from.length - 1)} more` : "";
        const cells = [tail(nameOf(items, origin) + more), h("span.dim", "→"), tail(nameOf(items)), times(items)];
        return searchRow("pair", nameOf(items), ...cells);
      },
    },
    {
      title: "Cast",
      items: derived.filter((tensor) => origin(tensor).dtype !== tensor.dtype),
      key: (tensor) => `${folded(tensor.name)}\0${origin(tensor).dtype}\0${tensor.dtype}`,
      row: (items) => {
        const cast = h("span", `${origin(items[0]).dtype} → ${items[0].dtype}`);
        return searchRow("noted", nameOf(items), tail(nameOf(items)), cast, times(items));
      },
    },
    {
      title: "Left out",
      items: sources.filter((source) => !source.used),
      key: (source) => folded(source.name),
      row: (items) => h("div.row.noted", tail(nameOf(items)), h("span", size(bytesOf(items))), times(items)),
    },
  ];
  const body = h("div");
  const choose = (kind) => {
    kinds.forEach((each, index) => (tabs[index].ariaPressed = each === kind));
    const groups = grouped(kind.items, kind.key).map((group) => group.items);
    body.replaceChildren(groups.length ? list(12, kind.row).show(groups) : h("p.dim", "No tensor."));
  };
  const label = (kind) => `${kind.title} ${number(kind.items.length)}`;
  const tabs = kinds.map((kind) => h("button", { onclick: () => choose(kind) }, label(kind)));
  choose(kinds.find((kind) => kind.items.length) ?? kinds[0]);
  return card("changes", "Changes", `from ${count(sources.length, "source tensor")}`, h("div.tools", tabs), body);
}

function notes() {
  const texts = [
    ...(result.notes ?? []),
    result.left_out?.length > 0 && `Left out: ${result.left_out.join(", ")}.`,
    report.too_large && "Part of this report was too large to keep. tensorferry inspect --html has no such limit.",
    report.lost && "The list of tensors and the timings did not arrive whole from the pool.",
  ].filter(Boolean);
  return texts.length > 0 && card("notes", "Notes", null, texts.map((text) => h("p", shortened(text))));
}

// What a prune did with each step.
function steps() {
  const fate = result.dry_run ? "would be removed" : "removed";
  const kept = Object.entries(result.kept).map(([name, reason]) => [name, `kept: ${reason}`]);
  const rows = [...result.removed.map((name) => [String(name), fate]), ...kept].sort((a, b) => naturally(b[0], a[0]));
  const row = ([name, text]) => h("div.row.step", code(name), h(text === fate ? "span.bad" : "span", text));
  return card("steps", "Steps", null, list(15, row).show(rows));
}

function provenance() {
  const { stamps, task, carried, ...origin } = report.provenance ?? {}; // those three are for reruns to compare
  const rest = Object.entries(result).filter(([key]) => !SHOWN_ABOVE.has(key));
  const run = report.task && `${report.task.run_id}, try ${report.task.try_number}`;
  const made = Object.entries({ "Airflow run": run, ended: report.time, Tensorferry: report.version });
  return card("provenance", "Provenance", null, facts([...new Map([...rest, ...Object.entries(origin)]), ...made]));
}

const verified = verification();
const shardings = grouped(tensors.filter((tensor) => tensor.sharding), (tensor) => tensor.sharding);
const stopped = (id, heading) => card(id, heading, null, h("p.mono", shortened(report.error)));
const charts = () => [
  h("div.column", sizes()),
  h("div.column", shares("dtypes", "Dtypes", dtypes), shares("shardings", "Shardings", shardings), time()),
];
document.body.append(
  header(),
  h(
    "main",
    report.error && (report.task.state === "skipped" ? stopped("skipped", "Skipped") : stopped("error", "Error")),
    (tree || !phases.length) && tiles(verified),
    verificationCard(verified),
    tree ? charts() : time(),
    notes(),
    report.stage === "prune" && result.kept && steps(),
    sources.length > 0 && changes(),
    tree && tree.element,
    provenance(),
  ),
);
