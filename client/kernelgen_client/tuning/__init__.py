"""Choosing the fastest of a kernel's candidate schedules on this CPU. Imported only when a kernel is tuned."""

from kernelgen_client.tuning.contest import Tuning

__all__ = ["Tuning"]
