// Requests to the service. Each failure has a message that says what to do.

import { showTokenProblem, token } from "./access.js";
import { parse } from "./json.js";

// A build may rightly take minutes, so a request waits for as long as the service answers other ones.
const PULSE_MS = 4000;
const LONGEST_MS = 600_000;

const SENDABLE = /^[ -~]+$/;

const DOWN = `The service at ${location.host} does not answer. Check that it runs and can be reached, then try again.`;
const NO_TOKEN = "This service needs a token. Ask whoever runs it for one of its KERNELGEN_TOKENS.";
const BAD_TOKEN = "The service does not accept this token. Check it against its KERNELGEN_TOKENS.";
const ODD_TOKEN = "A token has only printable ASCII characters. Enter it again.";

/**
 * The answer as "json", "text" or "blob". A refusal's error has `status`, and `problems` in the service's form.
 * `name` is what the list is to call a model.
 */
export async function ask(path, { as = "json", body, name, signal } = {}) {
  const sent = token();
  const headers = { "Content-Type": "application/json" };
  if (SENDABLE.test(sent)) headers.Authorization = `Bearer ${sent}`;
  if (name) headers["Kernelgen-Model"] = encodeURIComponent(name.toWellFormed());
  const silence = new AbortController();
  const stopWatching = watch(silence);
  let response, content;
  try {
    const either = AbortSignal.any([silence.signal, signal].filter(Boolean));
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal: either });
    if (!response.ok) content = await response.json().catch(() => null);
    else content = as === "json" ? parse(await response.text()) : await response[as]();
  } catch {
    throw new Error(DOWN);
  } finally {
    stopWatching();
  }
  const { ok, status } = response;
  const error = ok ? null : Object.assign(refusal(status, content?.detail, sent), { status });
  if (sent === token()) {
    if (status === 401) showTokenProblem(error.message);
    if (ok && path.startsWith("v1/kernels")) showTokenProblem(""); // some other routes need no token
  }
  if (error) throw error;
  return content;
}

function refusal(status, problems, sent) {
  if (status === 401 && !sent) return new Error(NO_TOKEN);
  if (status === 401) return new Error(SENDABLE.test(sent) ? BAD_TOKEN : ODD_TOKEN);
  if (!problems?.[0]?.msg) return new Error(`A proxy answered ${status}. ${DOWN}`);
  return Object.assign(new Error(problems[0].msg), { problems });
}

/** Aborts `silence` if a health check stays unanswered for a pulse. Returns the function that ends the watch. */
function watch(silence) {
  let checking = false;
  const end = setTimeout(() => silence.abort(), LONGEST_MS);
  const pulse = setInterval(() => {
    if (checking) return silence.abort();
    checking = true;
    fetch("healthz", { cache: "no-store", signal: silence.signal }).then(() => { checking = false; }, () => {});
  }, PULSE_MS);
  return () => {
    clearTimeout(end);
    clearInterval(pulse);
  };
}

/** Returns a function that gives a new signal and aborts the one before, so that only the latest answer counts. */
export function turns() {
  let latest = null;
  return () => {
    latest?.abort();
    latest = new AbortController();
    return latest.signal;
  };
}
