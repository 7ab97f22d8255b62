"""The fault that a worker reports, with its remedy."""

from .exchanges import Exchanges
from .lifecycle import STALL_SECONDS, Lifecycle
from .replica import EXIT_SECONDS
from .running import Running
from .snapshot import outage_fault
from .table import Table


def fault_of(
    model: Lifecycle, table: Table, running: Running, exchanges: Exchanges, now: float
) -> str | None:
    """Why no work is getting done, if that is no fault of the work."""
    process = model.replica.process
    if process and process.outage:
        return outage_fault(process.outage)
    if failed := model.failed_load:
        return f"{failed.message} It keeps trying, and `gpuworkers reload` tries at once."
    if exchanges.error is not None:
        return f"It cannot use its queues ({exchanges.error}). Mend the broker."
    if now < running.paused_until:
        return f"The result backend refuses its results ({running.unstored_error}). Mend the backend."
    if process and now >= process.killed_at + EXIT_SECONDS:
        return "Its model process was killed, and does not exit. Check `nvidia-smi` and the kernel log."
    if exchanges.under_way is not None and now - exchanges.begins_at >= STALL_SECONDS:
        return f"A fetch has taken {STALL_SECONDS:.0f} s. Look for a `task_received` receiver that hangs."
    if now - table.storing_since(process) >= STALL_SECONDS:
        return (
            f"A result has waited {STALL_SECONDS:.0f} s to be stored. "
            "Look for a handler, a signal receiver or a result backend that hangs."
        )
    return None
