// The kernel on show: its views and its downloads.

import { kindOf } from "./kinds.js";
import { describeModel, showModel } from "./model.js";
import { ask, turns } from "./service.js";
import { $, element, number, pretty } from "./text.js";

const SUFFIXES = { object: "o", header: "h", asm: "s", ir: "ll", artifact: "kgen" };
const LACKING = { // the views and downloads that each kind lacks
  kernel: ["model"],
  gpu: ["model", "object", "header"],
  part: ["model", "object", "header"],
  model: ["asm", "schedule", "header", "ir", "object"],
};
const LONGEST_VIEW = 200_000; // characters; a model's manifest can be megabytes
const GONE = "The service has evicted this kernel, or an earlier version built it. Press Build to make it anew.";

const nextTurn = turns();
let kernel = null; // its manifest
let view = "asm";

const isGpu = () => kernel?.target.startsWith("sm_") ?? false;
const cause = (error) => (error.status === 404 ? GONE : error.message);

export function showKernel(manifest, how) {
  reset(manifest, `${number(manifest.code_size)} bytes, ${how}`, "");
}

export function showNothing(message = "Press Build to see the kernel.") {
  reset(null, "", message);
}

/** Marks the result as outdated if the editor has changed since it was built. */
export function markOutdated(outdated) {
  $("result").classList.toggle("outdated", outdated && Boolean(kernel));
}

function reset(manifest, status, text) {
  kernel = manifest;
  $("status").textContent = status;
  $("view").textContent = text;
  $("download-problem").textContent = "";
  $("downloads").hidden = !kernel;
  const lacking = LACKING[isGpu() ? "gpu" : kernel ? kindOf(kernel) : "kernel"];
  for (const button of $("result").querySelectorAll("button")) button.hidden = lacking.includes(button.value);
  if (lacking.includes(view)) view = lacking.includes("asm") ? "model" : "asm";
  showModel(kernel);
  markOutdated(false);
  showView();
}

async function showView() {
  const signal = nextTurn();
  for (const tab of $("tabs").children) tab.setAttribute("aria-pressed", tab.value === view);
  $("view").classList.toggle("prose", view === "model");
  let text = kernel && (view === "model" ? describeModel(kernel) : pretty(view === "schedule" ? kernel.schedule : kernel));
  if (text?.length > LONGEST_VIEW) text = `${text.slice(0, LONGEST_VIEW)}\n… The rest is in the artifact.`;
  if (kernel && view in SUFFIXES) {
    $("view").textContent = "…";
    text = await ask(`v1/kernels/${kernel.key}/${view}`, { as: "text", signal }).catch(cause);
  }
  if (kernel && !signal.aborted) $("view").textContent = text;
}

/** Downloads through fetch, since a plain link cannot carry the token. */
async function download(form) {
  const wanted = kernel;
  const name = `kernel.${form === "asm" && isGpu() ? "ptx" : SUFFIXES[form]}`;
  $("download-problem").textContent = "";
  try {
    const href = URL.createObjectURL(await ask(`v1/kernels/${wanted.key}/${form}`, { as: "blob" }));
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    if (wanted === kernel) $("download-problem").textContent = cause(error);
  }
}

for (const tab of $("tabs").children) tab.onclick = () => { view = tab.value; showView(); };
for (const button of $("downloads").querySelectorAll("button")) button.onclick = () => download(button.value);
