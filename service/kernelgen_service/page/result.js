// The kernel or model on show: what it is, its views and its downloads.

import { fields, pretty } from "./json.js";
import { kindOf, PURPOSES } from "./kinds.js";
import { showModel } from "./model.js";
import { overview } from "./overview.js";
import { ask, turns } from "./service.js";
import { $, bytes, element, link, modelName, shortKey, terms } from "./text.js";

const SUFFIXES = { object: "o", header: "h", asm: "s", ir: "ll", artifact: "kgen" };
const OF_PARTS = ["asm", "schedule", "manifest", "ir", "artifact"];
const OFFERED = { // each kind's views and downloads, with the view that it opens in first
  kernel: [...OF_PARTS, "header", "object"],
  gpu: OF_PARTS,
  part: OF_PARTS,
  model: ["overview", "manifest", "artifact"],
  loader: ["overview", "manifest", "artifact"],
  incomplete: ["overview", "manifest"],
};
const TITLES = { model: "Model", loader: "Loader", incomplete: "A graph with no code" };
const LONGEST_VIEW = 200_000; // characters; a model's manifest can be megabytes
const GONE = "The service has evicted this kernel, or an earlier version built it. " +
  "Build its config, or compile its model, to make it anew.";

const nextView = turns();
const nextSummary = turns();
let entry = null; // its manifest
let view = "asm";

const isGpu = () => entry.target.startsWith("sm_");
const cause = (error) => (error.status === 404 ? GONE : error.message);

export function showEntry(manifest, how) {
  reset(manifest, `${bytes(manifest.code_size)} of code, ${how}`);
  const offered = OFFERED[isGpu() ? "gpu" : kindOf(manifest)];
  for (const button of $("result").querySelectorAll("button[value]")) button.hidden = !offered.includes(button.value);
  $("downloads").hidden = !offered.includes("artifact");
  $("no-weights").hidden = kindOf(manifest) !== "model";
  if (kindOf(manifest) !== "kernel" || !offered.includes(view)) [view] = offered; // it stays from build to build
  showView();
  describe();
  findInList();
}

export function showNothing(message = "Press Build to see the code.") {
  reset(null, "");
  setTitle("Result");
  $("facts").replaceChildren();
  $("downloads").hidden = true;
  setView(message, "prose");
}

function reset(manifest, status) {
  entry = manifest;
  nextView();
  nextSummary();
  $("status").textContent = status;
  $("download-problem").textContent = "";
  $("tabs").hidden = !entry;
  showModel(entry && kindOf(entry) === "model" ? entry : null);
}

function setTitle(title) {
  $("title").textContent = title;
  document.title = entry ? `${title} · kernelgen` : "kernelgen";
}

/** Only the list knows a model's names, and the models of a kernel. */
async function findInList() {
  const signal = nextSummary();
  const found = await ask(`v1/kernels?search=${entry.key}`, { signal }).catch(() => null);
  if (!signal.aborted) describe(found?.kernels.find(({ key }) => key === entry.key));
}

function describe(summary) {
  const { key, target, config } = entry;
  const kind = kindOf(entry);
  setTitle(kind === "model" && summary ? modelName(summary) : TITLES[kind] ?? `${config.op} kernel`);
  const owner = (model) =>
    element("span", { className: "owner" }, link(model.key, modelName(model)), ` for ${model.target}`);
  $("facts").replaceChildren(...terms(
    ["Target", target],
    ["Options", ...(summary && kind === "model" ? [fields(summary.options) || "defaults"] : [])],
    ["Purpose", ...[PURPOSES[config.op]].filter(Boolean)],
    ["Used by", ...(summary?.models ?? []).map(owner)],
    ["Key", element("code", { title: key }, shortKey(key))],
  ));
}

function setView(content, className) {
  $("view").replaceChildren(content);
  $("view").className = className;
}

export async function showView() {
  if (!entry) return;
  const signal = nextView();
  for (const tab of $("tabs").children) tab.setAttribute("aria-pressed", tab.value === view);
  if (view === "overview") return setView(overview(entry), "prose");
  try {
    setView("…", "code");
    const text = view in SUFFIXES
      ? await ask(`v1/kernels/${entry.key}/${view}`, { as: "text", signal })
      : pretty(view === "schedule" ? entry.schedule : entry);
    const rest = text.length > LONGEST_VIEW ? "\n… The rest is in the download." : "";
    if (!signal.aborted) setView(text.slice(0, LONGEST_VIEW) + rest, "code");
  } catch (error) {
    if (!signal.aborted) setView(cause(error), "prose");
  }
}

/** Downloads through fetch, since a plain link cannot carry the token. */
async function download(form) {
  const wanted = entry;
  const name = `${entry.config.op === "graph" ? "model" : "kernel"}.${form === "asm" && isGpu() ? "ptx" : SUFFIXES[form]}`;
  $("download-problem").textContent = "";
  try {
    const href = URL.createObjectURL(await ask(`v1/kernels/${wanted.key}/${form}`, { as: "blob" }));
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    if (wanted === entry) $("download-problem").textContent = cause(error);
  }
}

for (const tab of $("tabs").children) tab.onclick = () => { view = tab.value; showView(); };
for (const button of $("downloads").querySelectorAll("button")) button.onclick = () => download(button.value);
