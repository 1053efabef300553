// Why text is not JSON, and where. Browsers give a position for only some mistakes.

const TOKEN = /"(?:[^"\\\n]|\\.)*"?|[{}[\]:,]|[^ \t\r\n{}[\]:,"]+/g;
const CLOSERS = { "{": "}", "[": "]" };
const PYTHON = new Map([["True", "true"], ["False", "false"], ["None", "null"]]);

function parses(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

function complaint(word, wanted) {
  if (PYTHON.has(word)) return `JSON spells ${word} as ${PYTHON.get(word)}`;
  if (/^['‘“]/.test(word)) return 'JSON strings take straight double quotes: "';
  if (/^(\/[/*]|#)/.test(word)) return "JSON has no comments";
  if (/^\s/.test(word)) return "this is not a plain space; type it again";
  if (word[0] === '"' && !parses(word)) return "this string is not closed, or has a bad escape or a tab";
  return `expected ${wanted}, found ${word.slice(0, 30)}`;
}

/** The first mistake, as a message and its [start, end), or null. */
export function mistake(text) {
  const open = [];
  let state = "value";
  let last = { 0: "", index: 0 };
  const at = (token, msg) => ({ msg, span: [token.index, token.index + token[0].length] });
  const wanted = () => ({
    value: "a value",
    name: "a name in double quotes",
    colon: "a colon",
    more: open.length ? `a comma or ${CLOSERS[open.at(-1)]}` : "the end",
  })[state];

  for (const token of text.replace(/^\uFEFF/, " ").matchAll(TOKEN)) {
    const [word] = token;
    const closes = word === CLOSERS[open.at(-1)];
    if (closes && last[0] === ",") return at(last, `JSON allows no comma before ${word}`);
    if (closes && (state === "more" || last[0] === open.at(-1))) {
      open.pop();
      state = "more";
    } else if (state === "value" && (word === "{" || word === "[")) {
      open.push(word);
      state = word === "{" ? "name" : "value";
    } else if (state === "value" && parses(word)) state = "more";
    else if (state === "name" && word[0] === '"' && parses(word)) state = "colon";
    else if (state === "colon" && word === ":") state = "value";
    else if (state === "more" && word === "," && open.length) state = open.at(-1) === "{" ? "name" : "value";
    else return at(token, complaint(word, wanted()));
    last = token;
  }
  return state === "more" && !open.length ? null : at(last, `the text ends here; expected ${wanted()}`);
}
