"""The nodes of `ai.onnx.ml`, which hold what they have learned in attributes.

Each becomes a node of the same operator that takes those numbers as weights, so they stay with the caller. The weights'
shapes are rounded up where training decides them, so that a retrained model is usually the same graph. A tensor of
texts becomes one of their numbers in a list that only the caller has.
"""
