import json
import re
from pathlib import Path

from kernelgen.config import OPS, Binary, Eltwise, Operand, Sum, parse
from kernelgen.config.post_ops import ALIASES, BINARY_NAMES, ELTWISE_NAMES
from kernelgen.config.sized import SizeHint

MANUAL = (Path(__file__).parents[2] / "docs" / "configs.md").read_text(encoding="utf-8")
KERNEL_OPS = OPS.keys() - {"runtime"}


def test_every_op_has_a_valid_example():
    assert {parse(json.loads(text)).op for text in re.findall(r"(?s)```json\n(.*?)```", MANUAL)} == KERNEL_OPS


def test_every_field_and_post_op_is_named():
    models = [Operand, SizeHint, Eltwise, Binary, Sum, *(OPS[op] for op in KERNEL_OPS)]
    fields = {name for model in models for name in model.model_json_schema()["properties"]}
    assert {*fields, *ELTWISE_NAMES, *BINARY_NAMES, *ALIASES} <= set(re.findall(r"`(\w+)`", MANUAL))
