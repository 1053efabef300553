"""Tuning records: the winning schedule for a config, target and CPU model. They are never evicted."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from kernelgen.building.recipe import Recipe
from kernelgen_client.fetching.files import make_private, write_whole
from kernelgen_client.fetching.protocol import serialise, sha256
from kernelgen_client.old_formats.tuning_records import upgraded_schedule

from .logs import event
from .refusal import Refusal

if TYPE_CHECKING:
    from .shared import SharedTier

FORMAT = 2


class TuningRecord(BaseModel):
    """A record keeps only the schedule's decisions, so it applies after an upgrade if a candidate still makes them."""

    config: dict[str, Any]
    target: str
    cpu: str
    schedule: dict[str, Any] | None  # None: the default won, and stays the choice as the default changes
    speedup: float | None
    reported: float
    format: int = 1  # the first format did not have this field

    def decisions(self) -> dict[str, Any] | None:
        if self.schedule and self.format == 1:
            return upgraded_schedule(self.schedule)
        return self.schedule


def _name(config: dict[str, Any], target: str, cpu: str) -> str:
    return sha256(serialise([config, target, cpu]))


def _decode(data: bytes | None) -> TuningRecord | None:
    with contextlib.suppress(ValidationError):
        return TuningRecord.model_validate_json(data) if data else None
    return None


class TuningRecords:
    """A file for each record, mirrored in Redis if there is one; the later report wins."""

    def __init__(self, folder: Path, shared: "SharedTier | None") -> None:
        self._folder = folder
        self._shared = shared

    async def get(self, recipe: Recipe, cpu: str) -> TuningRecord | None:
        name = _name(recipe.config.canonical(), recipe.target.name, cpu)
        local = _decode(await asyncio.to_thread(self._read, name))
        if not self._shared:
            return local
        remote = _decode(await self._shared.get_record(name))
        if local and (not remote or local.reported > remote.reported):
            await self._shared.put_record(name, local.model_dump_json().encode())
            return local
        if remote and remote != local:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._write, name, remote)
        return remote

    async def put(self, record: TuningRecord) -> None:
        name = _name(record.config, record.target, record.cpu)
        try:
            await asyncio.to_thread(self._write, name, record)
        except OSError as error:
            raise Refusal.of(503, "not_stored", f"cannot store the record: {error.strerror or error}") from None
        if self._shared:
            await self._shared.put_record(name, record.model_dump_json().encode())
        fields = record.model_dump(exclude={"reported"})
        if record.config["op"] == "graph":
            del fields["config"]  # it may take megabytes
        event(logging.INFO, "tuned", **fields, name=name)

    def _read(self, name: str) -> bytes | None:
        try:
            return (self._folder / f"{name}.json").read_bytes()
        except OSError:
            return None

    def _write(self, name: str, record: TuningRecord) -> None:
        make_private(self._folder)
        write_whole(self._folder / f"{name}.json", record.model_dump_json().encode())
