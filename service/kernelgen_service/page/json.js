// JSON that keeps its numbers as they were written. JavaScript would round a 64-bit integer, and write 1.0 as 1.

const LONGEST_LINE = 44;

export const KEEPS_NUMBERS = "rawJSON" in JSON; // it came with the reviver's `source`

class Written extends Number {
  constructor(source) {
    super(source);
    this.source = source;
  }
}

export function parse(text) {
  return JSON.parse(text, (_, value, context) => {
    const isAltered = KEEPS_NUMBERS && typeof value === "number" && context.source !== String(value);
    return isAltered ? new Written(context.source) : value;
  });
}

const isNested = (value) => value !== null && typeof value === "object" && !(value instanceof Written);

const scalar = (value) => (value instanceof Written ? value.source : JSON.stringify(value));

/** An object or list stays on one line if that is short. */
export function pretty(value, indent = "") {
  if (!isNested(value)) return scalar(value);
  const list = Array.isArray(value);
  const inner = indent + "  ";
  const parts = Object.entries(value).map(([k, item]) => (list ? "" : `${JSON.stringify(k)}: `) + pretty(item, inner));
  const [open, close] = list ? "[]" : "{}";
  const line = open + parts.join(", ") + close;
  if (indent && line.length < LONGEST_LINE) return line;
  return `${open}\n${parts.map((part) => inner + part).join(",\n")}\n${indent}${close}`;
}

function terse(value) {
  if (!isNested(value)) return typeof value === "string" ? value : scalar(value);
  if (Array.isArray(value)) return `[${value.map(terse)}]`;
  return `{${Object.entries(value).map(([name, item]) => `${name}=${terse(item)}`)}}`;
}

/** An object's fields as a search takes them. The sizes come first, since a row is cut off at the window's edge. */
export function fields(object) {
  const isLong = (value) => isNested(value) && typeof value[0] !== "number";
  const sorted = Object.entries(object).sort((a, b) => isLong(a[1]) - isLong(b[1]));
  return sorted.map(([name, value]) => `${name}=${terse(value)}`).join(" ");
}
