"""Chooses the fastest schedules on this CPU: `contest` for a kernel, `model` and `search` for a whole model."""

from kernelgen_client.tuning.contest import Tuning

__all__ = ["Tuning"]
