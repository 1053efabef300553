// The lists of cached models and kernels. Probes, and graphs that have no code, are in neither.

import { fields, pretty } from "./json.js";
import { loaderPurpose, PURPOSES } from "./kinds.js";
import { ask, turns } from "./service.js";
import { $, bytes, counted, element, link, modelName, number } from "./text.js";

const PAGE = 10;

class List {
  #nextTurn = turns();
  #offset = 0;
  #drawn = ""; // rows that have not changed stay, and with them the focus

  /** `id` is the element's, and the word for its entries. `row` makes the cells of one. */
  constructor(id, kinds, row) {
    Object.assign(this, { id, kinds, row });
    this.#part(".newer").onclick = () => this.#turnTo(Math.max(this.#offset - PAGE, 0));
    this.#part(".older").onclick = () => this.#turnTo(this.#offset + PAGE);
  }

  #part(selector) {
    return $(this.id).querySelector(selector);
  }

  async #turnTo(offset) {
    await this.show(offset);
    this.#part("tbody a")?.focus({ preventScroll: true });
  }

  async show(offset = this.#offset) {
    const signal = this.#nextTurn();
    const search = $("search").value.trim();
    const query = new URLSearchParams({ search, offset, limit: PAGE });
    for (const kind of this.kinds) query.append("kind", kind);
    const cache = await ask(`v1/kernels?${query}`, { signal }).catch((error) => error);
    if (signal.aborted) return;
    if (cache instanceof Error) {
      showFailure(cache);
      return this.#draw([], 0, 0, "");
    }
    if (offset && offset >= cache.matches) return this.show(0); // evicted meanwhile
    showTotals(cache);
    this.#draw(cache.kernels, offset, cache.matches, search ? `No ${this.id} match.` : "None yet.");
  }

  #draw(entries, offset, matches, nothing) {
    this.#offset = offset;
    const range = `${number(offset + 1)}–${number(offset + entries.length)} of ${number(matches)}`;
    this.#part(".range").textContent = matches ? range : nothing;
    this.#part(".pages").hidden = matches <= PAGE;
    this.#part(".newer").disabled = !offset;
    this.#part(".older").disabled = offset + PAGE >= matches;
    this.#part("table").hidden = !matches;
    if (JSON.stringify(entries) === this.#drawn) return;
    this.#drawn = JSON.stringify(entries);
    this.#part("tbody").replaceChildren(...entries.map((entry) => element("tr", {}, ...this.row(entry))));
  }
}

const LISTS = [new List("models", ["model"], modelRow), new List("kernels", ["kernel", "part", "loader"], kernelRow)];

export const showCache = () => Promise.all(LISTS.map((list) => list.show()));

export function focusRow(key) {
  const row = $("cache").querySelector(`td:first-child a[href="#key=${key}"]`);
  if (!row) return scrollTo(0, 0);
  row.focus({ preventScroll: true });
  row.scrollIntoView({ block: "center" });
}

function showTotals({ hits, misses, bytes: size, unusable }) {
  const asked = hits + misses;
  const rate = asked ? `hit rate ${Math.round((100 * hits) / asked)}% of ${counted(asked, "request")}` : "no requests";
  $("rate").textContent = `${bytes(size)} on disk; ${rate} since the service started`;
  $("cache-note").textContent = unusable
    ? `Not listed: ${counted(unusable, "entry", "entries")} from another signing key, or damaged. ` +
      "Each is rebuilt when it is asked for, or else evicted in time."
    : "";
}

function showFailure(error) {
  $("rate").textContent = "";
  $("cache-note").textContent = error.status === 401 ? "The lists need a token." : error.message;
}

const cell = (className, ...content) => element("td", { className }, ...content);

/** One whose text may be cut off. */
const clipped = (className, ...content) =>
  Object.assign(cell(`clipped ${className}`, ...content), { title: content.map((x) => x.textContent ?? x).join("") });

function modelRow(model) {
  const { key, target, options, config, code_size } = model;
  return [
    clipped("name", link(key, modelName(model))),
    cell("", target),
    clipped("options", fields(options) || element("span", { className: "absent" }, "defaults")),
    cell("number nodes", number(config.nodes)),
    cell("number", bytes(code_size)),
    clipped("", `${config.inputs.join(", ")} → ${config.outputs.join(", ")}`),
  ];
}

function kernelRow({ key, kind, config: { op, ...rest }, target, code_size, models: [model, ...others] }) {
  const about = kind === "loader" ? loaderPurpose(target) : PURPOSES[op] ?? fields(rest);
  const more = others.length ? ` +${others.length}` : "";
  return [
    cell("", link(key)),
    cell("", kind === "loader" ? kind : op),
    cell("", target),
    cell("number", bytes(code_size)),
    model ? clipped("owner", link(model.key, modelName(model)), more) : cell("owner"),
    Object.assign(cell("clipped", about), { title: pretty(rest) }),
  ];
}

$("search").oninput = () => LISTS.forEach((list) => list.show(0));
