"""Which levels can be measured on one target for others. Each target keeps a level's promise in its own way."""

from collections.abc import Sequence

from kernelgen_client.base_client import BaseClient

_TYPES = ("f32", "s16", "bf16", "s8")  # that a product may multiply, the finest first
_LAYER = {"op": "matmul", "m": None, "n": 256, "k": 256, "weights": {"const": True}}


def is_coarser_elsewhere(level: str, target: str, others: Sequence[str], client: BaseClient) -> bool:
    """True if one of the others rounds further at that level, so that an error on `target` does not bound its own."""

    def coarseness(name: str) -> int:
        multiplies = client.artifact(_LAYER | {"precision": level}, name).manifest.get("multiplies", "f32")
        return _TYPES.index(multiplies)

    return level != "highest" and any(coarseness(other) > coarseness(target) for other in others if other != target)
