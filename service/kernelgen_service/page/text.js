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

/** The terms and descriptions of a `dl`, from [term, ...content] for each. One with no content is left out. */
export function terms(...rows) {
  return rows.filter((row) => row.length > 1)
    .flatMap(([term, ...content]) => [element("dt", {}, term), element("dd", {}, ...content)]);
}

export const shortKey = (key) => key.slice(0, 12);

export const link = (key, text = shortKey(key)) => element("a", { href: `#key=${key}` }, text);

/** Files that differ only in their weights are one model here, with several names. */
export const modelName = ({ key, names }) => names.join(", ") || `Unnamed ${shortKey(key)}`;
