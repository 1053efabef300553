// Making elements and text. Whatever comes from a config or from the service is set as text, never as markup.

export const $ = (id) => document.getElementById(id);

export const number = (value) => value.toLocaleString("en");

export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

export function bytes(count) {
  const [unit, size] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, size]) => count >= size) ?? ["B", 1];
  return `${Number((count / size).toPrecision(3))} ${unit}`;
}

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** An object or list stays on one line if that is short. */
export function pretty(value, indent = "") {
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const list = Array.isArray(value);
  const inner = indent + "  ";
  const parts = Object.entries(value).map(([k, item]) => (list ? "" : `${JSON.stringify(k)}: `) + pretty(item, inner));
  const [open, close] = list ? "[]" : "{}";
  const line = open + parts.join(", ") + close;
  if (indent && line.length < 44) return line;
  return `${open}\n${parts.map((part) => inner + part).join(",\n")}\n${indent}${close}`;
}
