// Requests to the service. Each failure has a message that says what to do.

import { recall, remember } from "./session.js";
import { $ } from "./text.js";

// A build may rightly take minutes, so a request waits for as long as the service answers other ones.
const PULSE_MS = 4000;
const LONGEST_MS = 600_000;

const DOWN = `The service at ${location.host} does not answer. Check that it runs and can be reached, then try again.`;
const NO_TOKEN = "This service needs a token. Ask whoever runs it for one of its KERNELGEN_TOKENS, and enter it as Token.";
const BAD_TOKEN = "The service does not accept this token. Check it against the service's KERNELGEN_TOKENS, and enter it again.";

/** The answer as "json", "text" or "blob". A refusal's error has `status`, and `problems` in the service's form. */
export async function ask(path, { as = "json", body, signal } = {}) {
  const token = $("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Error("A token has only printable ASCII characters. Enter it again.");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const silence = new AbortController();
  const stopWatching = watch(silence);
  let response, content;
  try {
    const either = AbortSignal.any([silence.signal, signal].filter(Boolean));
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal: either });
    content = await (response.ok ? response[as]() : response.json().catch(() => null));
  } catch {
    throw new Error(DOWN);
  } finally {
    stopWatching();
  }
  if (response.ok) return content;
  if (response.status === 401) $("token-label").hidden = false;
  throw Object.assign(refusal(response.status, content?.detail, token), { status: response.status });
}

function refusal(status, problems, token) {
  if (status === 401) return new Error(token ? BAD_TOKEN : NO_TOKEN);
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

$("token").value = recall("token") ?? "";
$("token-label").hidden = !$("token").value;
$("token").addEventListener("input", () => remember("token", $("token").value));
