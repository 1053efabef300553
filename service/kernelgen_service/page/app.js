// Building a request, and opening what the address names.

import { whenTokenChanges } from "./access.js";
import {
  addressedKey, addressedRequest, addressKey, addressRequest, clearAddress, DEFAULT_TARGET, LONGEST_CONFIG,
} from "./address.js";
import { focusRow, showCache } from "./cache.js";
import * as editor from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { showInstructions } from "./intro.js";
import { KEEPS_NUMBERS, pretty } from "./json.js";
import { kindOf } from "./kinds.js";
import { showProblems } from "./problems.js";
import * as edited from "./request.js";
import { showEntry, showNothing, showView } from "./result.js";
import { ask, turns } from "./service.js";
import { recall } from "./session.js";
import { mistake } from "./syntax.js";
import { $, number } from "./text.js";

const EVICTED = "The service has no code with this key. The link may be cut short, or the code evicted. " +
  "Compile the model or build the config again.";
const DAMAGED_SCHEDULE = "The schedule in this address is damaged. Get the whole address, or use the default.";

const nextTurn = turns();
let shown = null; // the request whose code is on show, if it came from one
let lastOpened = null; // the key to whose row the focus returns
let retry = null; // repeats what the service has refused for want of a token
let hasTargets = false;

/** Drops the last result and its problems, and any answer that is still on its way. */
function begin(message) {
  shown = retry = null;
  showProblems([]);
  showNothing(message);
  compareWithEditor();
  return nextTurn();
}

function compareWithEditor() {
  $("outdated").hidden = !shown || edited.isSame(shown, edited.current());
}

/** What has no config in the editor gets the page to itself. */
function showAlone(isAlone) {
  document.body.classList.toggle("alone", isAlone);
}

function focusResult() {
  $("title").focus({ preventScroll: true });
  if (document.body.classList.contains("alone")) scrollTo(0, 0);
  else $("result").scrollIntoView();
}

function askForToken(again) {
  showNothing("This needs a token, which goes in the field at the top.");
  retry = again;
  $("token").focus({ preventScroll: true });
}

/** A link's build takes the focus. The user's own leaves it in the form. */
async function build(request, { isLink = false } = {}) {
  const signal = begin("Building…");
  const isShort = isLink || request.config.length <= LONGEST_CONFIG;
  if (isShort) addressRequest(request);
  else clearAddress();
  showAlone(false);
  if (isLink) focusResult();
  const { config, target, schedule, name } = request;
  const wrong = mistake(config) ?? (schedule && mistake(schedule) && { msg: DAMAGED_SCHEDULE });
  if (wrong) return refuse([wrong], config);
  // The text goes as typed: parsing it here would drop a repeated key and round large numbers.
  const body = `{"target": ${JSON.stringify(target)}, "schedule": ${schedule || null}, "config": ${config.trim()}}`;
  const start = performance.now();
  try {
    const { cached, ...manifest } = await ask("v1/kernels", { body, name, signal });
    if (signal.aborted) return;
    if (!isShort) addressKey(manifest.key);
    shown = request;
    showEntry(manifest, cached ? "from the cache" : `built in ${number(Math.round(performance.now() - start))} ms`);
    compareWithEditor();
    if (isLink) focusResult();
    else $("title").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForToken(() => build(request, { isLink }));
    refuse(error.problems ?? [{ msg: error.message }], config);
  }
  refresh();
}

function refuse(problems, config) {
  showNothing("Nothing was built. The cause is under the config.");
  showProblems(problems, config);
  $("problems").scrollIntoView({ block: "nearest" });
}

async function open(key) {
  const signal = begin("Opening…");
  lastOpened = key;
  try {
    const manifest = await ask(`v1/kernels/${key}`, { signal });
    const { request, how = "from the cache" } = await requestFor(manifest, signal);
    if (signal.aborted) return;
    if (request) {
      edited.replace(request);
      addressRequest(request, { replaces: true });
      shown = request;
    }
    showAlone(!request);
    showEntry(manifest, how);
  } catch (error) {
    if (signal.aborted) return;
    showAlone(true);
    if (error.status === 401) return askForToken(() => open(key));
    showNothing(error.status === 404 ? EVICTED : error.message);
    showCache();
  }
  focusResult();
}

/** The `request` that builds a cached entry again, if there is one that fits the editor and the address. */
async function requestFor(manifest, signal) {
  const kind = kindOf(manifest);
  const config = pretty(manifest.config);
  const { key, target, schedule } = manifest;
  const request = (isTuned) => ({ config, target, schedule: isTuned ? JSON.stringify(schedule) : "" });
  if (config.length > LONGEST_CONFIG) return {};
  if (kind === "model" && KEEPS_NUMBERS) return { request: request(Object.keys(schedule.kernels ?? {}).length > 0) };
  if (kind !== "kernel") return {};
  const rank = (await candidateKeys(config, target, signal)).indexOf(key);
  const how = rank < 0 ? "from an earlier version; Build uses today's default schedule" : undefined;
  return { request: request(rank > 0), how };
}

/** The keys of the candidate schedules, the default first. There are none if this version refuses the config. */
async function candidateKeys(config, target, signal) {
  try {
    const body = `{"target": ${JSON.stringify(target)}, "cpu": "any", "config": ${config}}`;
    return (await ask("v1/tuning/candidates", { body, signal })).candidates.map(({ key }) => key);
  } catch (error) {
    if (error.status === 422) return [];
    throw error;
  }
}

/** With `keepsEdits`, the address's build is shown beside whatever the editor has. */
function followAddress({ keepsEdits = false } = {}) {
  const request = addressedRequest();
  if (addressedKey()) {
    open(addressedKey());
  } else if (request) {
    if (!keepsEdits) edited.replace(request);
    build(request, { isLink: true });
  } else {
    begin();
    showAlone(false);
    focusRow(lastOpened);
  }
}

async function refresh() {
  await Promise.all([showCache(), showInstructions(), loadTargets()]);
}

/** The lists lie above the result, and push it down when they first arrive. */
async function firstRefresh() {
  await refresh();
  if (document.activeElement === $("title")) focusResult();
}

async function loadTargets() {
  if (hasTargets) return;
  const answer = await ask("v1/targets").catch(() => null); // the list says why not
  if (!answer) return;
  hasTargets = true;
  edited.offerTargets(answer.targets.map(({ name }) => name));
}

/** Changes the editor's text. On a touch screen it gets no focus, which would bring up the keyboard. */
function changeText(change) {
  change();
  showProblems([]);
  if (matchMedia("(pointer: coarse)").matches) $("request").scrollIntoView();
  else editor.focus();
}

$("example").append(...Object.keys(EXAMPLES).map((name) => new Option(name)));
$("example").onchange = () => {
  const name = $("example").value;
  const example = { config: pretty(EXAMPLES[name]), target: edited.current().target, schedule: "", name };
  $("example").value = "";
  changeText(() => edited.replace(example));
};
$("back").onclick = () => changeText(edited.bringBack);
$("revert").onclick = () => changeText(() => edited.replace(shown));
$("to-editor").onclick = () => {
  $("request").scrollIntoView();
  editor.focus();
};
$("request").onsubmit = (event) => {
  event.preventDefault();
  build(edited.current());
};
$("request").addEventListener("edit", compareWithEditor);
whenTokenChanges(() => {
  if (retry) retry();
  else showView();
  firstRefresh();
});
// Unlike hashchange, this also comes for a link to the very address that the tab has.
window.onpopstate = () => followAddress();
window.onfocus = () => showCache(); // a model may have been compiled in a terminal meanwhile
history.scrollRestoration = "manual";

const resumed = edited.resume({ config: pretty(Object.values(EXAMPLES)[0]), target: DEFAULT_TARGET, schedule: "" });
const isReload = performance.getEntriesByType("navigation")[0]?.type === "reload";
followAddress({ keepsEdits: resumed && isReload && recall("address") === location.hash });
firstRefresh();
