// The config's text, in the Ace editor, with marks where it is wrong.

import { $ } from "./text.js";

// Tab leaves the editor, as it does any field, and the browser keeps its own shortcuts.
const UNWANTED_COMMANDS = [
  "indent", "outdent", "gotoline", "find", "replace", "findnext", "findprevious", "openCommandPalette", "showSettingsMenu",
];

ace.config.set("useStrictCSP", true); // its styles come from a file
const editor = ace.edit($("editor"), {
  useWorker: false, // syntax.js explains mistakes better. It must come before the mode, which would start one
  mode: "ace/mode/json",
  behavioursEnabled: false, // so that no bracket or quote appears that was not typed
  textInputAriaLabel: "Config",
  newLineMode: "unix",
  tabSize: 2,
  wrap: true,
  showPrintMargin: false,
  highlightActiveLine: false,
});
const { session } = editor;
const field = editor.textInput.getElement();
let markers = [];
let isReplacing = false;

editor.commands.removeCommands(UNWANTED_COMMANDS.map((name) => editor.commands.byName[name]).filter(Boolean));
editor.commands.addCommand({ name: "build", bindKey: "Ctrl-Enter|Cmd-Enter", exec: () => $("request").requestSubmit() });
editor.textInput.setAriaLabel();
field.setAttribute("aria-describedby", "problems");
new ResizeObserver(() => editor.resize()).observe($("editor"));
session.on("change", () => mark([]));

export const text = () => editor.getValue();

/** One undo takes it back whole. The first text of all cannot be undone. */
export function setText(value, { isFirst = false } = {}) {
  if (value === text()) return;
  isReplacing = true;
  if (isFirst) {
    session.setValue(value);
  } else {
    session.markUndoGroup();
    editor.setValue(value, -1);
    session.markUndoGroup();
  }
  isReplacing = false;
  session.setScrollTop(0);
}

/** Calls back after each change that the user makes, an undo included. */
export function onEdit(callback) {
  session.on("change", () => isReplacing || queueMicrotask(callback));
}

/** Marks each problem's `span`, which is [start, end) in the text, and scrolls to the first. */
export function mark(problems) {
  for (const marker of markers) session.removeMarker(marker);
  const position = (offset) => session.doc.indexToPosition(offset);
  const ranges = problems.map(({ span }) => ace.Range.fromPoints(...span.map(position)));
  markers = ranges.map((range) => session.addMarker(range, "wrong", "text"));
  session.setAnnotations(problems.map(({ msg }, index) => ({ row: ranges[index].start.row, text: msg, type: "error" })));
  field.setAttribute("aria-invalid", ranges.length > 0);
  if (ranges.length) editor.renderer.scrollCursorIntoView(ranges[0].start, 0.3);
}

/** With an offset, the cursor goes there. */
export function focus(offset) {
  if (offset !== undefined) {
    editor.selection.moveToPosition(session.doc.indexToPosition(offset));
    editor.renderer.scrollCursorIntoView(null, 0.3);
  }
  editor.focus();
}
