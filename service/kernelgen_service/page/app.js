// Building and opening kernels. A build's address holds its whole request, so it outlasts eviction and upgrades.

import { showCache } from "./cache.js";
import * as editor from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { kindOf } from "./kinds.js";
import { showError, showProblems } from "./problems.js";
import { markOutdated, showKernel, showNothing } from "./result.js";
import { ask, turns } from "./service.js";
import { recall, remember } from "./session.js";
import { mistake } from "./syntax.js";
import { $, pretty } from "./text.js";

const DEFAULT_TARGET = "avx2";
const LONGEST_CONFIG = 16_000; // characters that an address may hold, and that an opened model may put in the editor

const nextTurn = turns();
let shown = null; // the request whose kernel is on show, if it came from one
let hasTargets = false;

/** Drops the last result and its problems, and any answer that is still on its way. */
function begin(message) {
  showProblems([]);
  showNothing(message);
  return nextTurn();
}

function finish(request, manifest, how) {
  shown = request;
  showKernel(manifest, how);
  markOutdated(Boolean(request) && !editor.isCurrent(request));
}

function fail(error, text) {
  showNothing("No kernel. The cause is under the config.");
  showError(error, text);
}

function setAddress(request) {
  const hash = `#${new URLSearchParams(Object.entries(request).filter(([, value]) => value))}`;
  if (JSON.stringify(addressed()) !== JSON.stringify(request)) history.pushState(null, "", hash);
  remember("address", location.hash);
}

/** Puts only the key in the address, for a config that cannot go there. It works until the kernel is evicted. */
function setKeyAddress(key) {
  if (addressedKey() !== key) history.pushState(null, "", `#key=${key}`);
}

const addressedKey = () => location.hash.match(/^#key=([0-9a-f]{64})$/)?.[1];

function addressed() {
  const fields = new URLSearchParams(location.hash.slice(1));
  if (!fields.has("config")) return null;
  const config = fields.get("config").replace(/\r\n?/g, "\n"); // as a text area holds it
  return { config, target: fields.get("target") || DEFAULT_TARGET, schedule: fields.get("schedule") ?? "" };
}

async function build() {
  const request = editor.current();
  const signal = begin("Building…");
  const wrong = mistake(request.config);
  if (wrong) return fail({ problems: [wrong] });
  if (request.schedule && mistake(request.schedule)) {
    return fail(new Error("The schedule in this address is damaged. Get the whole address, or use the default."));
  }
  const isShort = request.config.length <= LONGEST_CONFIG;
  if (isShort) setAddress(request);
  // The text goes as typed: parsing it here would drop a repeated key and round large numbers.
  const { config, target, schedule } = request;
  const body = `{"target": ${JSON.stringify(target)}, "schedule": ${schedule || null}, "config": ${config.trim()}}`;
  const start = performance.now();
  try {
    const { cached, ...manifest } = await ask("v1/kernels", { body, signal });
    if (signal.aborted) return;
    if (!isShort) setKeyAddress(manifest.key);
    finish(request, manifest, cached ? "from the cache" : `built in ${Math.round(performance.now() - start)} ms`);
  } catch (error) {
    if (signal.aborted) return;
    fail(error, config);
  }
  showCache();
  loadTargets();
}

async function open(key) {
  const signal = begin("Opening…");
  $("request").scrollIntoView();
  try {
    const manifest = await ask(`v1/kernels/${key}`, { signal });
    if (signal.aborted) return;
    const kind = kindOf(manifest);
    const config = pretty(manifest.config);
    if (kind === "part" || config.length > LONGEST_CONFIG) {
      setKeyAddress(key);
      const what = kind === "part" ? `a model's own ${manifest.config.op} kernel` : "a model too large for the editor";
      return finish(null, manifest, `${what}, for ${manifest.target}`);
    }
    const rank = (await candidateKeys(manifest, signal)).indexOf(key);
    if (signal.aborted) return;
    const schedule = rank > 0 ? JSON.stringify(manifest.schedule) : "";
    editor.replace({ config, target: manifest.target, schedule });
    setAddress(editor.current());
    const how = rank < 0 ? "from an earlier version; Build uses today's default schedule" : "from the cache";
    finish(editor.current(), manifest, how);
  } catch (error) {
    if (signal.aborted) return;
    fail(error.status === 404 ? new Error("The service has evicted this kernel. Build it from its config.") : error);
    showCache();
  }
}

/** The keys of the candidate schedules, the default first. There are none if this version refuses the config. */
async function candidateKeys({ config, target }, signal) {
  try {
    const body = JSON.stringify({ config, target, cpu: "any" });
    return (await ask("v1/tuning/candidates", { body, signal })).candidates.map(({ key }) => key);
  } catch (error) {
    if (error.status === 422) return [];
    throw error;
  }
}

function followAddress() {
  if (addressedKey()) return open(addressedKey());
  const request = addressed();
  if (!request) return;
  editor.replace(request);
  build();
}

function chooseExample(config) {
  editor.replace({ config: pretty(config), target: editor.current().target, schedule: "" });
  begin();
}

async function loadTargets() {
  if (hasTargets) return;
  const answer = await ask("v1/targets").catch(() => null); // the list of kernels says why not
  if (!answer) return;
  hasTargets = true;
  editor.offerTargets(answer.targets.map(({ name }) => name));
}

$("example").append(...Object.keys(EXAMPLES).map((name) => new Option(name)));
$("example").onchange = () => {
  chooseExample(EXAMPLES[$("example").value]);
  $("example").value = "";
};
$("back").onclick = () => { editor.bringBack(); begin(); };
$("config").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) build();
};
$("token").onchange = () => { showCache(); loadTargets(); };
$("request").onsubmit = (event) => { event.preventDefault(); build(); };
$("request").addEventListener("edit", () => {
  if (shown) markOutdated(!editor.isCurrent(shown));
});
$("cache").addEventListener("open", (event) => open(event.detail));
window.onhashchange = followAddress;

const resumed = editor.resume();
if (!resumed) editor.replace({ config: pretty(Object.values(EXAMPLES)[0]), target: DEFAULT_TARGET, schedule: "" });
showNothing();
// After a reload, edits since the last build stay in the editor.
const hasEdits = resumed && addressed() && recall("address") === location.hash && !editor.isCurrent(addressed());
if (!hasEdits) followAddress();
showCache();
loadTargets();
