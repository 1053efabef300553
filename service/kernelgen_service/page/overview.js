// What stands for a graph in place of assembly, which only its kernels have.

import { kindOf, loaderPurpose } from "./kinds.js";
import { counted, element, number, terms } from "./text.js";

const paragraph = (...content) => element("p", {}, ...content);

export function overview(manifest) {
  const describe = { model: ofModel, loader: ofLoader, incomplete: ofIncomplete }[kindOf(manifest)];
  return describe(manifest);
}

function ofLoader({ target }) {
  return paragraph(`This code ${loaderPurpose(target)}. `, "Compiling for another kind of CPU needs it. It runs no model.");
}

function ofIncomplete({ needs }) {
  return element("div", {},
    paragraph("This graph has no code yet. These tensors decide its shapes, so they must be among its constants:"),
    paragraph(element("code", {}, needs.join(", "))),
    paragraph("A session sends them by itself, and gets another key."));
}

/** With those inside their bodies. */
function allNodes({ nodes }) {
  const bodies = (node) => Object.values(node.attributes ?? {}).filter((value) => value.nodes);
  return nodes.flatMap((node) => [node, ...bodies(node).flatMap(allNodes)]);
}

/** How often each word occurs, the commonest first. */
function tally(words) {
  return [...Map.groupBy(words, (word) => word)].sort((a, b) => b[1].length - a[1].length)
    .map(([word, all]) => [word, all.length]);
}

function ofModel({ config, model }) {
  const nodes = allNodes(config);
  const tensor = ({ name, dtype, shape }) =>
    element("code", { className: "line" }, `${name}: ${dtype} [${shape.map((size) => size.name ?? size).join(", ")}]`);
  const counts = (words) => tally(words).map(([word, count]) => `${number(count)}\u00a0${word}`).join(", ") || "none";
  const remark = ([text, count]) => element("span", { className: "line" }, `${number(count)} layer(s) ${text}`);
  return element("div", {},
    paragraph(
      `${counted(nodes.length, "node")} in ${counted(model.steps.length, "step")}, `,
      `on ${counted(model.kernels.length, "kernel")}. `,
      `It has ${counted(model.weights.length, "weight")}, whose values the service does not get.`),
    element("dl", {}, ...terms(
      ["Inputs", ...model.inputs.map(tensor)],
      ["Outputs", ...model.outputs.map(tensor)],
      ["Nodes", counts(nodes.map(({ op }) => op))],
      ["Steps", counts(model.steps.map(({ kind }) => kind))],
      ["Remarks", ...tally((model.remarks ?? []).map(({ text }) => text)).map(remark)],
    )));
}
