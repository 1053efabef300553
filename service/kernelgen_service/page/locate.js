// Where a field lies in JSON text.

const TOKEN = /"(?:[^"\\]|\\.)*"|[{}[\]]|[^\s{}[\],:"]+/g;

/**
 * The [start, end) of the field at `path` in valid JSON, or of the name of its nearest ancestor that is there.
 * Of a field with a list of objects, such as `nodes`, it gives only the name: most of those are right.
 */
export function locate(text, path) {
  const tokens = [...text.matchAll(TOKEN)];
  const end = (token) => token.index + token[0].length;
  let next = 0;
  let found = null;

  function value(depth, onPath, name) {
    const first = tokens[next++];
    if (onPath && depth) found = [(name ?? first).index, end(name ?? first)];
    const closer = { "{": "}", "[": "]" }[first[0][0]];
    const hasObjects = closer === "]" && tokens[next][0] === "{";
    if (closer) {
      for (let index = 0; tokens[next][0] !== closer; index++) {
        const key = closer === "}" ? tokens[next++] : undefined;
        value(depth + 1, onPath && path[depth] === (key ? JSON.parse(key[0]) : index), key);
      }
      next++;
    }
    const isWhollyWrong = !hasObjects && (depth === path.length || !closer);
    if (onPath && depth && isWhollyWrong) found = [(name ?? first).index, end(tokens[next - 1])];
  }

  value(0, true);
  return found;
}
