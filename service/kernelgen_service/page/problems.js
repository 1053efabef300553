// The list of problems under the editor, and their marks in its text.

import { locate } from "./locate.js";
import { $, element } from "./text.js";

function position(text, offset) {
  const lines = text.slice(0, offset).split("\n");
  return `line ${lines.length}, column ${[...lines.at(-1)].length + 1}`;
}

/** Each problem has a `msg`, and perhaps the service's `loc` or a `span` of `text`, which is what was sent. */
export function showProblems(problems, text = $("config").value) {
  const spans = [];
  $("problems").replaceChildren(...problems.map(({ loc = [], msg, span }) => {
    const inConfig = loc[1] === "config";
    const path = loc.slice(inConfig && loc.length > 2 ? 2 : 1);
    span ??= inConfig && text === $("config").value ? locate(text, loc.slice(2)) : null;
    if (span) spans.push(span);
    const field = path.map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`)).join("").slice(1);
    const place = [span && position(text, span[0]), field].filter(Boolean).join(", ");
    return element("li", {}, element("b", {}, place && `${place}: `), msg);
  }));
  $("config").setAttribute("aria-invalid", spans.length > 0);

  let done = 0;
  $("marks").replaceChildren();
  for (const [start, end] of spans.sort((a, b) => a[0] - b[0])) {
    if (start < done) continue;
    $("marks").append(text.slice(done, start), element("mark", {}, text.slice(start, end)));
    done = end;
  }
  $("marks").append(text.slice(done) + "\n");
  if (spans.length) $("config").scrollTop = $("marks").querySelector("mark").offsetTop - 100;
  $("marks").scrollTop = $("config").scrollTop;
}

export function showError(error, text) {
  showProblems(error.problems ?? [{ msg: error.message }], text);
}

$("config").addEventListener("input", () => $("marks").replaceChildren());
$("config").addEventListener("scroll", () => { $("marks").scrollTop = $("config").scrollTop; });
