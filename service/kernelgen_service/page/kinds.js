// What a manifest is of: a kernel that a request can name, a model, or a kernel that is only ever part of a model.

const NAMED_OPS = ["matmul", "brgemm", "conv2d", "shuffle", "rnn_postgemm", "rnn", "runtime"];

export function kindOf({ config }) {
  if (config.op === "graph") return "model";
  return NAMED_OPS.includes(config.op) && !config.formula ? "kernel" : "part";
}
