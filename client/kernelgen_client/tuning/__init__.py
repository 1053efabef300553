"""Choosing the fastest schedules on this CPU: `contest` for a kernel, `model` and `search` for a whole model.

Imported only when something is tuned.
"""

from kernelgen_client.tuning.contest import Tuning

__all__ = ["Tuning"]
