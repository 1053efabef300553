// Configs to start from.

export const EXAMPLES = {
  "Linear layer with GELU": {
    op: "matmul", m: null, n: 3072, k: 768, bias: "f32",
    weights: { dtype: "f32", transposed: true, const: true },
    post_ops: [{ op: "gelu_erf" }],
  },
  "4-bit weights": {
    op: "matmul", m: null, n: 4096, k: 4096,
    src: { dtype: "f32", quantize: 128 },
    weights: { dtype: "u4", transposed: true, const: true, scale: "group", zero_point: "group", group: 128 },
  },
  "3×3 convolution": {
    op: "conv2d", shape: [null, 64, 56, 56], out_channels: 64, kernel: 3, padding: 1, layout: "nhwc",
    post_ops: [{ op: "relu" }],
  },
  "LSTM": { op: "rnn", cell: "lstm", steps: null, batch: null, input: 256, hidden: 256 },
  "Feed-forward block (a graph)": {
    op: "graph", opset: 20,
    inputs: [{ name: "x", shape: [64, 128] }],
    weights: [{ name: "gain", shape: [128] }, { name: "up", shape: [128, 512] }, { name: "down", shape: [512, 128] }],
    nodes: [
      { op: "LayerNormalization", inputs: ["x", "gain"], outputs: ["normal"] },
      { op: "MatMul", inputs: ["normal", "up"], outputs: ["wide"] },
      { op: "Relu", inputs: ["wide"], outputs: ["active"] },
      { op: "MatMul", inputs: ["active", "down"], outputs: ["change"] },
      { op: "Add", inputs: ["x", "change"], outputs: ["y"] },
    ],
    outputs: ["y"],
  },
};
