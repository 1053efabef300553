// A model's steps, each with its nodes and its kernel, and its memory plan.

import { drawPlan, markStep } from "./plan.js";
import { $, element, link, number } from "./text.js";

const AT_ONCE = 300; // steps; a model may have tens of thousands

let manifest = null;

/** Null hides the section. */
export function showModel(shown) {
  manifest = shown;
  $("model").hidden = !manifest;
  $("steps").replaceChildren();
  if (!manifest) return;
  drawPlan(manifest.model.memory, manifest.model.steps, reveal);
  listUpTo(AT_ONCE);
}

function listUpTo(count) {
  const { steps } = manifest.model;
  const from = $("steps").childElementCount;
  for (const [index, step] of steps.slice(from, count).entries()) $("steps").append(row(step, from + index));
  const left = steps.length - $("steps").childElementCount;
  Object.assign($("more-steps"), { hidden: !left, textContent: `More steps (${number(left)} left)` });
}

function reveal(index) {
  listUpTo(index + 1);
  const step = $("steps").children[index];
  $("steps").querySelector(".chosen")?.classList.remove("chosen");
  step.classList.add("chosen");
  step.querySelector("a").focus({ preventScroll: true });
  step.scrollIntoView({ block: "nearest" });
}

/** The node at a path such as [1, "then_branch", 7], with the `bodies` that it lies in. */
function nodeAt([index, attribute, ...rest], graph = manifest.config) {
  const node = graph.nodes[index];
  if (!attribute) return { op: node.op, name: node.name || `#${index}`, bodies: [] };
  const inner = nodeAt(rest, node.attributes[attribute]);
  return { ...inner, bodies: [`${node.op} #${index} ${attribute}`, ...inner.bodies] };
}

/** A node with a body is left out where the step names one inside it. Earlier versions wrote -1 for an input. */
function nodesOf({ nodes, inner = [] }) {
  const own = nodes.filter((index) => index >= 0 && !inner.some(([holder]) => holder === index));
  return [...own.map((index) => [index]), ...inner].map((path) => nodeAt(path));
}

function row(step, index) {
  const nodes = nodesOf(step);
  const where = nodes.at(-1)?.bodies.join(" › ");
  const names = element("details", {},
    element("summary", {}, nodes.map(({ op }) => op).join(" "), ...(where ? [element("small", {}, ` in ${where}`)] : [])),
    element("div", {}, nodes.map(({ op, name }) => `${op} ${name}`).join("\n")));
  const shown = element("tr", { onmouseenter: () => markStep(index), onmouseleave: () => markStep(null) },
    element("td", { className: "number" }, number(index)),
    element("td", { className: "kind" }, step.kind),
    element("td", {}, link(manifest.model.kernels[step.kernel].key)),
    element("td", {}, nodes.length ? names : "–"));
  shown.dataset.kind = step.kind;
  return shown;
}

$("more-steps").onclick = () => {
  const first = $("steps").childElementCount;
  listUpTo(first + AT_ONCE);
  reveal(first);
};
