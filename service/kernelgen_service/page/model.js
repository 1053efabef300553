// A model's steps, each with its nodes and its kernel, and its memory plan.

import { drawPlan, markStep } from "./plan.js";
import { $, bytes, counted, element, number } from "./text.js";

const AT_ONCE = 300; // steps; a model may have tens of thousands

let manifest = null;

/** Hides the section for anything but a model with code. */
export function showModel(shown) {
  manifest = shown?.model ? shown : null;
  $("model").hidden = !manifest;
  $("steps").replaceChildren();
  if (!manifest) return;
  const { steps, memory } = manifest.model;
  const { total, slots } = drawPlan(memory.buffers, steps, reveal);
  const unshared = memory.buffers.reduce((sum, buffer) => sum + buffer[3], 0);
  $("plan-figure").hidden = !total;
  $("plan-total").textContent = total
    ? `${bytes(total)} in ${counted(slots, "slot")}, for ${counted(memory.buffers.length, "buffer")} that add up to ${bytes(unshared)}`
    : "No buffer has a planned place.";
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
  $("steps").querySelector(".chosen")?.classList.remove("chosen");
  $("steps").children[index].classList.add("chosen");
  $("steps").children[index].scrollIntoView({ block: "nearest" });
}

function row({ kind, kernel, nodes }, index) {
  const { key } = manifest.model.kernels[kernel];
  const held = nodes.map((node) => ({ name: `#${node}`, ...manifest.config.nodes[node] }));
  const names = element("details", {},
    element("summary", {}, held.map(({ op }) => op).join(" ")),
    element("div", {}, held.map(({ op, name }) => `${op} ${name}`).join("\n")));
  const step = element("tr", { onmouseenter: () => markStep(index), onmouseleave: () => markStep(null) },
    element("td", { className: "step" }, number(index)),
    element("td", { className: "kind" }, kind),
    element("td", {}, element("a", { href: `#key=${key}` }, key.slice(0, 12))),
    element("td", {}, held.length ? names : "–"));
  step.dataset.kind = kind;
  return step;
}

/** The summary that is shown in place of assembly, which only a model's kernels have. */
export function describeModel({ config, model, needs }) {
  if (!model) {
    return "This graph has no code yet. The values of these tensors decide its shapes, so they must be among its " +
      `constants:\n\n  ${needs.join("\n  ")}\n\nA session sends them by itself, and gets another key.`;
  }
  const tensor = ({ name, dtype, shape }) => `  ${name}: ${dtype} [${shape.map((size) => size.name ?? size).join(", ")}]`;
  const tally = (names) => Object.entries(Object.groupBy(names, (name) => name))
    .sort((a, b) => b[1].length - a[1].length).map(([name, all]) => `${number(all.length)} ${name}`).join(", ");
  return [
    `${counted(config.nodes.length, "node")} in ${counted(model.steps.length, "step")}, on ${counted(model.kernels.length, "kernel")}`,
    `${counted(model.weights.length, "weight")}; their values stay with the caller`,
    "", "Inputs", ...model.inputs.map(tensor),
    "", "Outputs", ...model.outputs.map(tensor),
    "", "Nodes", `  ${tally(config.nodes.map(({ op }) => op))}`,
    "", "Steps", `  ${tally(model.steps.map(({ kind }) => kind))}`,
  ].join("\n");
}

$("more-steps").onclick = () => listUpTo($("steps").childElementCount + AT_ONCE);
