// The request that is being edited: { config, target, schedule, name }, all as text. No typed config is ever lost.

import * as editor from "./editor.js";
import { recall, remember } from "./session.js";
import { $ } from "./text.js";

let schedule = ""; // empty for the default
let given = null; // the config that was last put there, unless it was the user's own
let drafts = []; // the typed requests that were replaced, latest last

export const current = () => ({ config: editor.text(), target: $("target").value, schedule, name: $("name").value });

/** A model's name changes nothing that is built. */
export const isSame = (a, b) => ["config", "target", "schedule"].every((name) => a?.[name] === b?.[name]);

const isTyped = () => editor.text() !== given && editor.text().trim() !== "";

/** Puts a request in the editor. A typed one that it displaces can be brought back. */
export function replace(request) {
  if (request.config !== editor.text()) {
    if (isTyped()) drafts.push(current());
    given = request.config;
  }
  show(request);
}

export function bringBack() {
  drafts = drafts.filter(({ config }) => config !== editor.text());
  const draft = drafts.pop();
  if (isTyped()) drafts.unshift(current());
  show(draft);
}

/** Returns to where this tab was before a reload, or else begins with `first`. Tells whether it was anywhere. */
export function resume(first) {
  const saved = recall("editor");
  drafts = saved?.drafts ?? [];
  given = saved ? saved.given : first.config;
  show(saved?.request ?? first, { isFirst: true });
  return Boolean(saved);
}

export function offerTargets(names) {
  const chosen = $("target").value;
  $("target").replaceChildren(...[...new Set([...names, chosen])].map((name) => new Option(name, name)));
  $("target").value = chosen;
}

function show(request, options) {
  if (![...$("target").options].some(({ value }) => value === request.target)) {
    $("target").append(new Option(request.target, request.target));
  }
  editor.setText(request.config, options);
  $("target").value = request.target;
  $("name").value = request.name ?? "";
  schedule = request.schedule;
  changed();
}

function changed() {
  $("pinned").hidden = !schedule;
  $("name-label").hidden = !/"op"\s*:\s*"graph"/i.test(editor.text());
  $("back").hidden = !drafts.some(({ config }) => config !== editor.text()); // an undo may have brought it back
  remember("editor", { request: current(), given, drafts });
  $("request").dispatchEvent(new Event("edit"));
}

editor.onEdit(changed);
$("target").addEventListener("change", changed);
$("name").addEventListener("input", changed);
$("unpin").addEventListener("click", () => {
  schedule = "";
  changed();
  $("build").focus();
});
