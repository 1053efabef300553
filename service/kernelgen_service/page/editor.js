// The request that is being edited: { config, target, schedule }, all as text. No typed config is ever lost.

import { recall, remember } from "./session.js";
import { $ } from "./text.js";

let schedule = ""; // empty for the default
let typed = false; // whether the config is the user's own
let drafts = []; // the typed requests that were replaced, latest last

export const current = () => ({ config: $("config").value, target: $("target").value, schedule });

export const isCurrent = (request) => Object.entries(current()).every(([name, value]) => request[name] === value);

/** Puts a request in the editor. A typed one that it displaces can be brought back. */
export function replace(request) {
  const same = request.config === $("config").value;
  if (typed && !same && $("config").value.trim()) drafts.push(current());
  show(request, typed && same);
}

export function bringBack() {
  const draft = drafts.pop();
  if (typed && $("config").value.trim()) drafts.unshift(current());
  show(draft, true);
}

/** Returns to where this tab was before a reload, if it was anywhere. */
export function resume() {
  const saved = recall("editor");
  if (!saved) return false;
  drafts = saved.drafts;
  show(saved.request, saved.typed);
  return true;
}

export function offerTargets(names) {
  const chosen = $("target").value;
  $("target").replaceChildren(...[...new Set([...names, chosen])].map((name) => new Option(name, name)));
  $("target").value = chosen;
}

function show(request, isTyped) {
  if (![...$("target").options].some(({ value }) => value === request.target)) {
    $("target").append(new Option(request.target, request.target));
  }
  $("config").value = request.config;
  $("target").value = request.target;
  schedule = request.schedule;
  typed = isTyped;
  changed();
}

function changed() {
  $("pinned").hidden = !schedule;
  $("back").hidden = !drafts.length;
  remember("editor", { request: current(), typed, drafts });
  $("request").dispatchEvent(new Event("edit"));
}

$("config").addEventListener("input", () => { typed = true; changed(); });
$("target").addEventListener("change", changed);
$("unpin").addEventListener("click", () => { schedule = ""; changed(); });
