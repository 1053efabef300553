from pathlib import Path

from kernelgen.graph.operators.__main__ import page


def test_the_page_of_operators_is_current():
    written = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")
    assert written == page(written), "python -m kernelgen.graph.operators docs/operators.md"
