// A memory plan as a picture: steps go to the right, addresses go up, and each buffer is a box.

import { $, bytes, counted, element, number } from "./text.js";

const HEIGHT = 1000;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const cursor = shape("rect", { class: "cursor", y: 0, width: 0, height: HEIGHT });

/** A buffer is [slot, first step, last step, bytes]. `choose` gets the step that writes one that is clicked. */
export function drawPlan({ buffers: planned, growing = [] }, steps, choose) {
  const plannedSlots = planned.reduce((count, [slot]) => Math.max(count, slot + 1), 0);
  const buffers = [...planned, ...growing.map(([slot, ...rest]) => [plannedSlots + slot, ...rest])];
  const sizes = [];
  for (const [slot, , , size] of buffers) sizes[slot] = Math.max(sizes[slot] ?? 0, size);
  let total = 0;
  const offsets = [];
  sizes.forEach((size, slot) => {
    offsets[slot] = total;
    total += size;
  });
  const scale = HEIGHT / (total || 1);
  const kinds = new Set();
  $("plan").setAttribute("viewBox", `0 0 ${steps.length} ${HEIGHT}`);
  $("plan").replaceChildren();
  for (const [slot, written, lastRead, size] of steps.length ? buffers : []) {
    const first = Math.min(written, steps.length - 1);
    const last = Math.min(lastRead, steps.length - 1); // an output outlasts every step
    const { kind } = steps[first];
    const place = { x: first, width: last - first + 1, y: HEIGHT - (offsets[slot] + size) * scale, height: size * scale };
    const title = shape("title", {}, `${bytes(size)}, from step ${first} (${kind}) to step ${last}`);
    const box = shape("rect", { ...place, "data-kind": kind }, title);
    box.classList.toggle("growing", slot >= plannedSlots);
    box.onclick = () => choose(first);
    $("plan").append(box);
    kinds.add(kind);
  }
  $("plan").append(cursor);
  $("plan").classList.toggle("dense", steps.length > 300);
  markStep(null);
  $("plan-top").textContent = bytes(total);
  $("plan-end").textContent = `step ${number(steps.length - 1)}`;
  $("plan-kinds").replaceChildren(...[...kinds].map((kind) => {
    const entry = element("span", { className: "kind" }, kind);
    entry.dataset.kind = kind;
    return entry;
  }));
  const unshared = bytes(buffers.reduce((sum, buffer) => sum + buffer[3], 0));
  $("plan-growing").hidden = !growing.length;
  $("plan-figure").hidden = !total;
  $("plan-total").textContent = total
    ? `${bytes(total)} in ${counted(sizes.length, "slot")}, for ${counted(buffers.length, "buffer")} that add up to ${unshared}`
    : "It needs no memory between its inputs and its outputs.";
}

export function markStep(index) {
  cursor.setAttribute("x", index ?? 0);
  cursor.setAttribute("width", index === null ? 0 : 1);
}
