// The address names what is on show. It holds the whole request where it can, and so outlasts eviction and upgrades.

import { isSame } from "./request.js";
import { remember } from "./session.js";

export const DEFAULT_TARGET = "avx2";
export const LONGEST_CONFIG = 16_000; // characters that an address may hold

export const addressedKey = () => location.hash.match(/^#key=(\w+)/)?.[1];

export function addressedRequest() {
  const fields = new URLSearchParams(location.hash.slice(1));
  if (!fields.has("config")) return null;
  const config = fields.get("config").replace(/\r\n?/g, "\n"); // as the editor holds it
  return { config, target: fields.get("target") || DEFAULT_TARGET, schedule: fields.get("schedule") ?? "" };
}

/** With `replaces`, Back does not return to the address before. */
export function addressRequest(request, { replaces = false } = {}) {
  const { config, target, schedule } = request;
  const hash = `#${new URLSearchParams({ config, target, ...(schedule && { schedule }) })}`;
  if (!isSame(addressedRequest(), request)) history[replaces ? "replaceState" : "pushState"](null, "", hash);
  remember("address", location.hash);
}

/** For a config that is too long for the address: it is empty during the build, and then has the key. */
export function clearAddress() {
  history.pushState(null, "", "#");
}

export function addressKey(key) {
  history.replaceState(null, "", `#key=${key}`);
}
