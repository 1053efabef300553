"""Writes the list of operators at the head of docs/operators.md, whose path is the argument."""

import sys
from pathlib import Path

from onnx import defs

from kernelgen.config.graph import Node
from kernelgen.graph.operators import microsoft, ml, pytorch, refusal, schemas
from kernelgen.graph.operators.call import OPERATORS


def page(old: str) -> str:
    """The sections that follow the list are kept as they are."""
    names = sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain})
    refused = [name for name in names if refusal(Node(op=name, outputs=()), {"": schemas.NEWEST_OPSET})]
    rows = {
        "translated": [name for name in names if name in OPERATORS],
        "run by ONNX's function body": [name for name in names if name not in OPERATORS and name not in refused],
        **{
            f"`{domain}`": sorted(name.rpartition(".")[2] for name in OPERATORS if name.startswith(f"{domain}."))
            for domain in (ml.DOMAIN, microsoft.DOMAIN, pytorch.DOMAIN)
        },
        "refused": refused,
    }
    lines = [
        "# Operators",
        "",
        f"Opsets {schemas.OLDEST_OPSET} to {schemas.NEWEST_OPSET}.",
        "`python -m kernelgen.graph.operators docs/operators.md` writes this list.",
        "Every other domain is refused, training among them. [Classical models](classical.md) describes `ai.onnx.ml`.",
        "[Models](models.md#what-is-refused) lists the forms of supported operators that are refused too.",
        "Those of the domain `pytorch` are ONNX's, but `MaxPool` keeps NaN, and `Softmax` gives zeros for a row of −∞.",
        "",
        "| | operators |",
        "|---|---|",
        *(f"| {kind} | {', '.join(operators)} |" for kind, operators in rows.items()),
    ]
    _, heading, sections = old.partition("\n## ")
    return "\n".join(lines) + "\n" + heading + sections


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(page(path.read_text(encoding="utf-8")), encoding="utf-8")
