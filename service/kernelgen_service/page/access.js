// The token. Its field appears when the service asks for one, and stays in view with the message until one is accepted.

import { recall, remember } from "./session.js";
import { $ } from "./text.js";

let tried = null; // Enter both changes the field and submits it

export const token = () => $("token").value.trim();

export const needsToken = () => !$("access").hidden;

/** An empty message says that the token was accepted. */
export function showTokenProblem(message) {
  $("token-problem").textContent = message;
  $("token").setAttribute("aria-invalid", Boolean(message));
  $("access").classList.toggle("refused", Boolean(message));
  if (message) {
    $("access").hidden = false;
    tried = null;
  }
}

export function whenTokenChanges(callback) {
  function use(event) {
    event.preventDefault();
    if (token() === tried) return;
    tried = token();
    callback();
  }
  $("access").onsubmit = use;
  $("token").onchange = use;
}

$("token").value = recall("token") ?? "";
$("access").hidden = !token();
$("token").addEventListener("input", () => remember("token", $("token").value));
