"use strict";
// Elements, and numbers as people read them. Every string becomes a text node: nothing here parses markup.

const ROW_PX = 26;
const COLOURS = ["#3b7ddd", "#f0993a", "#2fa883", "#a56be0", "#e2607a", "#39aecb", "#b5a531", "#8794a7"];
const MAX_TEXT = 20000;

// Characters that would be invisible, or would reorder their neighbours, are spelt out.
const visible = (text) =>
  text.replace(/(?!\n)[\p{Cc}\p{Cf}]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

// h("p.dim", {title: "..."}, "text", element, [more]). Children that are null, false or "" are left out.
function h(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(Object.assign(element, properties).style, style);
  }
  for (const child of children.flat(2)) {
    if (child) element.append(child instanceof Node ? child : visible(String(child)));
  }
  return element;
}

function scaled(value, units) {
  let power = 0;
  for (; value >= 999.5 && power < units.length - 1; power++) value /= 1000;
  return Number(value.toPrecision(3)) + units[power];
}

const size = (bytes) => scaled(bytes, [" B", " kB", " MB", " GB", " TB"]);
const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const sum = (items, weigh) => items.reduce((total, item) => total + weigh(item), 0);
const shortened = (text) => (text.length > MAX_TEXT ? `${text.slice(0, MAX_TEXT)}…` : text);
const colourAt = (index) => COLOURS[Math.min(index, COLOURS.length - 1)];
const code = (text) => h("span.mono", { title: visible(text) }, text);
// A name that does not fit loses its start, since its end says more.
const tail = (text) => h("span.mono.tail", { title: visible(text) }, h("bdi", { dir: "ltr" }, text));
const dot = (colour) => h("i.dot", { style: { background: colour } });

function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  const [per, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Number((seconds / per).toPrecision(3))} ${unit}`;
}

const card = (id, title, hint, ...content) => h("section", { id }, h("h2", title, hint && h("small", hint)), content);

// Each part is [amount, colour], and `whole` is the amount that would fill the bar.
function bar(parts, whole, kind = "") {
  const part = ([amount, background]) => h("i", { style: { width: `${(100 * amount) / (whole || 1)}%`, background } });
  return h(`span.bar${kind}`, parts.map(part));
}

function facts(pairs) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const known = pairs.filter(([, value]) => value != null && value !== "" && value.length !== 0);
  return h("dl", known.map(([name, value]) => [h("dt", name), h("dd.mono", shortened(text(value)))]));
}

// A scrolling list of any length, of which only the rows in view exist. `show(items)` fills it.
function list(maxRows, draw) {
  const rows = h("div");
  const element = h("div.list", { style: { maxHeight: `${maxRows * ROW_PX}px` }, onscroll: paint }, rows);
  let items = [];
  const drawn = new Map(); // rows that stay in view are kept, and with them the keyboard's focus

  function paint() {
    const first = Math.max(0, Math.floor(element.scrollTop / ROW_PX) - 4);
    const end = Math.min(items.length, first + maxRows + 9);
    for (const [index, row] of drawn) {
      if (index < first || index >= end) drawn.delete(index), row.remove();
    }
    for (let index = end - 1; index >= first; index--) {
      if (drawn.has(index)) continue;
      const row = draw(items[index], index);
      row.style.top = `${index * ROW_PX}px`;
      rows.insertBefore(row, drawn.get(index + 1) ?? null);
      drawn.set(index, row);
    }
  }

  function show(newItems, focused) {
    items = newItems;
    rows.style.height = `${items.length * ROW_PX}px`;
    rows.replaceChildren();
    drawn.clear();
    if (focused === undefined) element.scrollTop = 0;
    paint();
    drawn.get(focused)?.focus({ preventScroll: true });
    return element;
  }
  return { element, show };
}
