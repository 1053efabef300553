"""The schedules in tuning records of format 1."""

from typing import Any

# The decisions that such a record may leave out, with the values that they then had.
_DIRECT_CONVOLUTION = {"pixels": 256, "tasks": 32, "dots": False, "gathers": False, "precision": "highest"}
_DEPTHWISE_CONVOLUTION = {"tasks": 8}
_WINOGRAD = {"precision": "highest"}


def upgraded_schedule(schedule: dict[str, Any]) -> dict[str, Any]:
    """The same schedule, with the decisions by which today's candidates are named."""
    match schedule:
        case {"kernels": dict(kernels)}:
            return {"kernels": {name: upgraded_schedule(each) for name, each in kernels.items()}}
        case {"algorithm": "direct", "chunk": _}:
            return _DIRECT_CONVOLUTION | schedule
        case {"algorithm": "direct"}:
            return _DEPTHWISE_CONVOLUTION | schedule
        case {"algorithm": _, "band": _}:
            return _WINOGRAD | schedule
        case {"registers": _, **decisions} if "mixing_rows" in decisions:  # attention's, when it weighed row by row
            return decisions | {"weighing_rows": 3}
        case {"section": _, **decisions}:  # a matmul's, which follows from the others
            return decisions
    return schedule
