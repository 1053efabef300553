// The list of cached kernels. Choosing one sends an "open" event, whose detail is its key.

import { ask, turns } from "./service.js";
import { $, counted, element, number, pretty } from "./text.js";

const PAGE = 20;
const PURPOSES = { runtime: "the runtime: the clients' thread pool", walker: "calls a model's steps in order" };

const nextTurn = turns();
let offset = 0;

export async function showCache(from = offset) {
  const signal = nextTurn();
  const search = $("search").value.trim();
  const query = new URLSearchParams({ search, offset: from, limit: PAGE });
  const cache = await ask(`v1/kernels?${query}`, { signal }).catch((error) => error);
  if (signal.aborted) return;
  if (cache instanceof Error) return showFailure(cache.message);
  if (from && from >= cache.matches) return showCache(0); // evicted meanwhile
  offset = from;

  const asked = cache.hits + cache.misses;
  const rate = asked ? `hit rate ${Math.round((100 * cache.hits) / asked)}% of ${number(asked)}` : "no requests";
  const size = `${(cache.bytes / 1e6).toFixed(2)} MB on disk`;
  $("rate").textContent = `${counted(cache.count, "kernel")}; ${size}; ${rate} since the service started`;
  $("cache-note").textContent = cache.unusable
    ? `Not listed: ${counted(cache.unusable, "entry", "entries")} from another signing key, or damaged. ` +
      "Each is rebuilt when it is asked for, or else evicted in time."
    : "";
  $("kernels").replaceChildren(...cache.kernels.map(row));
  const shown = `${number(offset + 1)}–${number(offset + cache.kernels.length)} of ${number(cache.matches)}`;
  const nothing = search ? "No kernel matches." : "No kernels yet.";
  $("range").textContent = cache.matches ? shown : nothing;
  $("newer").disabled = !offset;
  $("older").disabled = offset + PAGE >= cache.matches;
}

function showFailure(message) {
  $("cache-note").textContent = message;
  for (const id of ["rate", "kernels", "range"]) $(id).replaceChildren();
  $("newer").disabled = $("older").disabled = true;
}

function row({ key, kind, config: { op, ...rest }, target, code_size }) {
  const onclick = () => $("cache").dispatchEvent(new CustomEvent("open", { detail: key }));
  const isOp = op !== "runtime";
  return element("tr", {},
    element("td", {}, element("button", { onclick }, key.slice(0, 12))),
    element("td", {}, isOp ? op : "–", ...(kind === "part" ? [element("small", {}, " in a model")] : [])),
    element("td", {}, target),
    element("td", { className: "number" }, number(code_size)),
    element("td", { title: pretty(rest) }, PURPOSES[op] ?? summary(rest)));
}

/** Lists the sizes before the nested fields, since the row is cut off at the window's edge. */
function summary(config) {
  const nested = (value) => value !== null && typeof value === "object" && typeof value[0] !== "number";
  const fields = Object.entries(config).sort((a, b) => nested(a[1]) - nested(b[1]));
  return fields.map(([name, value]) => `${name}=${JSON.stringify(value).replaceAll('"', "")}`).join(" ");
}

$("search").oninput = () => showCache(0);
$("newer").onclick = () => showCache(Math.max(offset - PAGE, 0));
$("older").onclick = () => showCache(offset + PAGE);
