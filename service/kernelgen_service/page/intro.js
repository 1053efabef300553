// The instructions, completed with this service's own address and key.

import { needsToken } from "./access.js";
import { $, element } from "./text.js";

const COPIED_MS = 1500;

let publicKey = null;

const forShell = (word) => (/^[\w+=:/.-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export async function showInstructions() {
  showSettings();
  if (publicKey) return;
  try {
    const answer = await fetch("v1/public-key");
    $("version").textContent = answer.headers.get("Kernelgen-Version");
    publicKey = (await answer.json()).public_key;
  } catch {
    return; // the list says why
  }
  showSettings();
}

/** The token itself is never shown. */
function showSettings() {
  const settings = [
    `export KERNELGEN_URL=${forShell(new URL(".", location.href).href.replace(/\/$/, ""))}`,
    `export KERNELGEN_PUBLIC_KEY=${forShell(publicKey ?? "…")}`,
    ...(needsToken() ? ["export KERNELGEN_TOKEN=your-token"] : []),
  ].join("\n");
  if ($("settings").textContent !== settings) $("settings").textContent = settings; // which would end a selection
}

function copyButton(command) {
  const button = element("button", { type: "button" }, "Copy");
  button.onclick = async () => {
    const copying = navigator.clipboard.writeText(command.textContent);
    button.textContent = await copying.then(() => "Copied", () => "Refused");
    setTimeout(() => { button.textContent = "Copy"; }, COPIED_MS);
  };
  return button;
}

new MutationObserver(showSettings).observe($("access"), { attributeFilter: ["hidden"] });
$("unencrypted").hidden = isSecureContext;
if (isSecureContext) {
  for (const command of $("how").querySelectorAll("pre")) command.after(copyButton(command));
}
