"""The kinds of a schedule's fields, and the decisions that name it in keys and tuning records."""

from collections.abc import Mapping
from dataclasses import Field, field, fields
from typing import Any, ClassVar, Protocol


class Schedule(Protocol):
    """A frozen dataclass of plain values. Fields that `==` leaves out are remarks, and the others decisions."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


def remark(default: Any) -> Any:
    """A field that informs people, and is no decision: keys and tuning records leave it out."""
    return field(default=default, compare=False)


def decisions(schedule: Schedule) -> dict[str, Any]:
    return {each.name: getattr(schedule, each.name) for each in fields(schedule) if each.compare}


def is_named_by(schedule: Schedule, given: Mapping[str, Any]) -> bool:
    """Whether `given` has exactly these decisions. Its remarks may be missing, or say anything."""
    remarks = {each.name for each in fields(schedule) if not each.compare}
    return decisions(schedule) == {name: value for name, value in given.items() if name not in remarks}
