// Whatever comes from a config or from the service is set as text, never as markup.

import { locate } from "./locate.js";

const EXAMPLES = {
  "Linear layer with GELU": {
    op: "matmul", m: null, n: 3072, k: 768, bias: "f32",
    weights: { dtype: "f32", transposed: true, const: true },
    post_ops: [{ op: "gelu_erf" }],
  },
  "4-bit weights": {
    op: "matmul", m: null, n: 4096, k: 4096,
    src: { dtype: "f32", quantize: 128 },
    weights: { dtype: "u4", transposed: true, const: true, scale: "group", zero_point: "group", group: 128 },
  },
  "3×3 convolution": {
    op: "conv2d", shape: [null, 64, 56, 56], out_channels: 64, kernel: 3, padding: 1, layout: "nhwc",
    post_ops: [{ op: "relu" }],
  },
  "LSTM": { op: "rnn", cell: "lstm", steps: null, batch: null, input: 256, hidden: 256 },
};

const $ = (id) => document.getElementById(id);
let kernel = null; // the manifest on show
let view = "asm";
let turn = 0; // counts changes of the view, so that a late answer does not replace a newer one

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** An object or list stays on one line if that is short. */
function pretty(value, indent = "") {
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const list = Array.isArray(value);
  const inner = indent + "  ";
  const parts = Object.entries(value).map(([k, item]) => (list ? "" : `${JSON.stringify(k)}: `) + pretty(item, inner));
  const [open, close] = list ? "[]" : "{}";
  const line = open + parts.join(", ") + close;
  if (indent && line.length < 44) return line;
  return `${open}\n${parts.map((part) => inner + part).join(",\n")}\n${indent}${close}`;
}

/** Rejects with an error whose `problems` are in the service's own form. */
async function ask(path, options) {
  const token = $("token").value.trim();
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  if (response.status === 401) $("token-label").hidden = false;
  const refusal = await response.json().catch(() => ({}));
  const message = refusal.detail?.[0].msg ?? `the service answered ${response.status}`;
  throw Object.assign(new Error(message), { problems: refusal.detail });
}

function showProblems(problems, text = $("config").value) {
  const spans = [];
  $("problems").replaceChildren(...problems.map(({ loc = [], msg, span }) => {
    const inConfig = loc[1] === "config";
    const path = loc.slice(inConfig && loc.length > 2 ? 2 : 1);
    span ??= inConfig && text === $("config").value ? locate(text, loc.slice(2)) : null;
    if (span) spans.push(span);
    const field = path.map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`)).join("").slice(1);
    const line = span ? `line ${text.slice(0, span[0]).split("\n").length}` : "";
    const place = [line, field].filter(Boolean).join(", ");
    return element("li", {}, element("b", {}, place && `${place}: `), msg);
  }));
  $("config").setAttribute("aria-invalid", spans.length > 0);

  let done = 0;
  $("marks").replaceChildren();
  for (const [start, end] of spans.sort((a, b) => a[0] - b[0])) {
    if (start < done) continue;
    $("marks").append(text.slice(done, start), element("mark", {}, text.slice(start, end)));
    done = end;
  }
  $("marks").append(text.slice(done) + "\n");
  if (spans.length) $("config").scrollTop = $("marks").querySelector("mark").offsetTop - 100;
  $("marks").scrollTop = $("config").scrollTop;
}

function showError(error, text) {
  showProblems(error.problems ?? [{ msg: error.message }], text);
}

async function showView() {
  const mine = ++turn;
  for (const tab of $("tabs").children) tab.setAttribute("aria-pressed", tab.value === view);
  if (!kernel) return;
  let text = pretty(view === "schedule" ? kernel.schedule : kernel);
  if (view !== "schedule" && view !== "manifest") {
    $("view").textContent = "…";
    text = await ask(`v1/kernels/${kernel.key}/${view}`).then((answer) => answer.text(), (error) => error.message);
  }
  if (mine === turn) $("view").textContent = text;
}

function showKernel(manifest, how) {
  kernel = manifest;
  $("status").textContent = kernel ? `${kernel.code_size.toLocaleString("en")} bytes, ${how}` : "";
  $("view").textContent = "";
  return showView();
}

async function build() {
  const text = $("config").value;
  try {
    JSON.parse(text.replace(/^\uFEFF/, " "));
  } catch (error) {
    const at = Number(/position (\d+)/.exec(error.message)?.[1]);
    showProblems([{ msg: error.message, span: Number.isNaN(at) ? null : [at, at + 1] }]);
    return showKernel(null);
  }
  $("build").disabled = true;
  const start = performance.now();
  try {
    // The text goes as typed: parsing it here would drop a repeated key and round large numbers.
    const body = `{"target": ${JSON.stringify($("target").value)}, "config": ${text.trim()}}`;
    const { cached, ...manifest } = await (await ask("v1/kernels", { method: "POST", body })).json();
    showProblems([]);
    showKernel(manifest, cached ? "from the cache" : `built in ${Math.round(performance.now() - start)} ms`);
  } catch (error) {
    showError(error, text);
    showKernel(null);
  }
  $("build").disabled = false;
  await showCache();
}

function edit(config) {
  $("config").value = pretty(config);
  showProblems([]);
}

async function open(key) {
  const manifest = await (await ask(`v1/kernels/${key}`)).json();
  edit(manifest.config);
  $("target").value = manifest.target;
  $("request").scrollIntoView();
  await showKernel(manifest, "from the cache");
}

async function showCache() {
  let cache;
  try {
    cache = await (await ask("v1/kernels")).json();
  } catch (error) {
    $("rate").textContent = error.message;
    return;
  }
  const asked = cache.hits + cache.misses;
  const rate = asked ? `hit rate ${Math.round((100 * cache.hits) / asked)}% of ${asked}` : "no requests yet";
  $("rate").textContent = `${cache.count} in ${(cache.bytes / 1e6).toFixed(2)} MB; ${rate}`;
  $("kernels").replaceChildren(...cache.kernels.map(({ key, config: { op, ...rest }, target, code_size }) =>
    element("tr", {},
      element("td", {}, element("button", { onclick: () => open(key).catch(showError) }, key.slice(0, 12))),
      element("td", {}, op),
      element("td", {}, target),
      element("td", { className: "number" }, code_size.toLocaleString("en")),
      element("td", { title: pretty(rest) }, summary(rest)))));
}

/** Sizes first, as the row is cut off at the window's edge. */
function summary(config) {
  const nested = (value) => value !== null && typeof value === "object" && typeof value[0] !== "number";
  const fields = Object.entries(config).sort((a, b) => nested(a[1]) - nested(b[1]));
  return fields.map(([name, value]) => `${name}=${JSON.stringify(value).replaceAll('"', "")}`).join(" ");
}

$("example").append(...Object.keys(EXAMPLES).map((name) => new Option(name)));
$("example").onchange = () => edit(EXAMPLES[$("example").value]);
$("config").oninput = () => $("marks").replaceChildren();
$("config").onscroll = () => { $("marks").scrollTop = $("config").scrollTop; };
$("config").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("build").click();
};
$("token").onchange = showCache;
$("request").onsubmit = (event) => { event.preventDefault(); build(); };
for (const tab of $("tabs").children) tab.onclick = () => { view = tab.value; showView(); };

edit(Object.values(EXAMPLES)[0]);
showView();
showCache();
ask("v1/targets").then((answer) => answer.json()).then(({ targets }) => {
  $("target").append(...targets.map(({ name }) => new Option(name, name, name === "avx2", name === "avx2")));
}, showError);
