"""Whether this whole process runs on an emulated processor."""

import os
from pathlib import Path
from typing import Literal


def _is_under_qemu() -> bool:
    # qemu makes /proc/self/exe name its guest, but leaves this link as the kernel has it.
    link = Path("/proc/thread-self/exe")
    return link.is_symlink() and "qemu-" in link.readlink().name


UNDER_QEMU = _is_under_qemu()

MACHINE_CODE: Literal["native", "emulated"] = "emulated" if UNDER_QEMU else "native"
"""How the processor's own instructions run here."""


def emulated_processor() -> str | None:
    """/proc/cpuinfo may describe the host instead."""
    return f"qemu {os.environ.get('QEMU_CPU', '')}".strip() if UNDER_QEMU else None
