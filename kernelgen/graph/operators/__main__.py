"""Writes docs/operators.md."""

import sys

from onnx import defs

from kernelgen.config.graph import Node
from kernelgen.graph.operators import microsoft, pytorch, refusal, schemas
from kernelgen.graph.operators.call import OPERATORS


def page() -> str:
    names = sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain})
    refused = [name for name in names if refusal(Node(op=name, outputs=()), {"": schemas.NEWEST_OPSET})]
    rows = {
        "translated": [name for name in names if name in OPERATORS],
        "run by ONNX's function body": [name for name in names if name not in OPERATORS and name not in refused],
        **{
            f"`{domain}`": sorted(name.rpartition(".")[2] for name in OPERATORS if name.startswith(f"{domain}."))
            for domain in (microsoft.DOMAIN, pytorch.DOMAIN)
        },
        "refused": refused,
    }
    lines = [
        "# Operators",
        "",
        f"Opsets {schemas.OLDEST_OPSET} to {schemas.NEWEST_OPSET}.",
        "`python -m kernelgen.graph.operators` writes this page.",
        "Every other domain is refused, `ai.onnx.ml` and training among them.",
        "[Models](models.md#what-is-refused) lists the forms of supported operators that are refused too.",
        "Those of the domain `pytorch` are ONNX's, but `MaxPool` keeps NaN, and `Softmax` gives zeros for a row of −∞.",
        "",
        "| | operators |",
        "|---|---|",
        *(f"| {kind} | {', '.join(operators)} |" for kind, operators in rows.items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.stdout.write(page())
