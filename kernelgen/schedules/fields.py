"""The kinds of a schedule's fields, and the decisions that name it in keys and tuning records."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, field, fields
from typing import Any, ClassVar, Protocol


class Schedule(Protocol):
    """A frozen dataclass of plain values. Fields that `==` leaves out are remarks, and the others decisions."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


def remark(default: Any) -> Any:
    """A field that informs people, and is no decision: keys and tuning records leave it out."""
    return field(default=default, compare=False)


def added(default: Any) -> Any:
    """A decision that is left out while it has its default, so that records from before it existed still apply."""
    return field(default=default, metadata={"unsaid": default})


def decisions(schedule: Schedule) -> dict[str, Any]:
    return _decisions(schedule, {each.name: getattr(schedule, each.name) for each in fields(schedule)})


def is_named_by(schedule: Schedule, given: Mapping[str, Any]) -> bool:
    """Whether `given` has exactly these decisions. Its remarks may be missing, or say anything."""
    return decisions(schedule) == _decisions(schedule, given)


def _decisions(schedule: Schedule, values: Mapping[str, Any]) -> dict[str, Any]:
    remarks = {each.name for each in fields(schedule) if not each.compare}
    unsaid = {each.name: each.metadata.get("unsaid", MISSING) for each in fields(schedule)}
    return {name: x for name, x in values.items() if name not in remarks and x != unsaid.get(name, MISSING)}
