// What a manifest is of. The kinds are the list's, except that the runtime counts as a part and a probe as a model.

const NAMED_OPS = ["matmul", "brgemm", "conv2d", "shuffle", "rnn_postgemm", "rnn"];

export const PURPOSES = {
  runtime: "the clients' thread pool",
  walker: "calls a model's steps in order",
};

export function kindOf({ config, target, needs }) {
  if (needs) return "incomplete";
  if (config.op === "graph") return target.includes("@") ? "loader" : "model";
  return NAMED_OPS.includes(config.op) && !config.formula ? "kernel" : "part";
}

export function loaderPurpose(target) {
  const [packed, host] = target.split("@");
  return `packs a model's weights for ${packed} on a machine with ${host}`;
}
