// The list of problems under the editor, and their marks in its text.

import * as editor from "./editor.js";
import { locate } from "./locate.js";
import { $, element } from "./text.js";

function position(text, offset) {
  const lines = text.slice(0, offset).split("\n");
  return `line ${lines.length}, column ${[...lines.at(-1)].length + 1}`;
}

/** A field's path in a request, as people write it: post_ops[1].op. */
function field(loc) {
  const path = loc.slice(loc[1] === "config" && loc.length > 2 ? 2 : 1);
  return path.map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`)).join("").slice(1);
}

/** Each has a `msg`, and perhaps the service's `loc` and `places`, or a `span` of `text`, which is what was sent. */
export function showProblems(problems, text) {
  const marks = [];
  $("problems").replaceChildren(...problems.map(({ loc = [], places = [loc], msg, span }) => {
    const labels = places.map((place) => {
      const found = span ?? (place[1] === "config" ? locate(text, place.slice(2)) : null);
      if (!found || text !== editor.text()) return field(place);
      marks.push({ span: found, msg });
      const label = [position(text, found[0]), field(place)].filter(Boolean).join(", ");
      return element("button", { type: "button", className: "link", onclick: () => editor.focus(found[0]) }, label);
    }).filter(Boolean);
    const listed = labels.flatMap((label, index) => [label, index + 1 < labels.length ? "; " : ": "]);
    return element("li", {}, element("b", {}, ...listed), msg);
  }));
  editor.mark(marks);
}
