"""The hardware and software of the benchmark machine."""

from __future__ import annotations

import os
import platform
import re
import time
from importlib.metadata import distributions
from pathlib import Path

import psutil
import torch

from headtally.concurrency import get_cpu_count

from .networks import capture_output

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

_CPUINFO = Path("/proc/cpuinfo")
_CPUINFO_TEXT = _CPUINFO.read_text() if _CPUINFO.is_file() else ""
# Keyed by the flag in /proc/cpuinfo. The last two are Arm's.
_INSTRUCTION_SETS = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512f": "AVX-512",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512_bf16": "AVX-512 BF16",
    "amx_int8": "AMX",
    "asimddp": "NEON dot product",
    "bf16": "NEON BF16",
}
_CPU_FLAGS = _INSTRUCTION_SETS.keys() & _CPUINFO_TEXT.split()
_TARGET_CPU_FLAGS = ("avx512_vnni", "avx512_bf16")
_PACKAGE_PATTERN = re.compile(
    r"headtally|torch|onnxruntime.*|openvino|nncf|tensorrt(.cu\d+)?|opencv.*|simplejpeg|numpy"
)

HAS_BF16 = bool(_CPU_FLAGS & {"avx512_bf16", "bf16"})
INT8_SATURATES = "avx2" in _CPU_FLAGS and not _CPU_FLAGS & {"avx_vnni", "avx512_vnni"}
"""Without VNNI, x86 adds pairs of INT8 products in 16 bits, so weights are limited to 7 bits."""


def describe_machine() -> dict[str, str]:
    name = re.search(r"model name\s*: (.+)", _CPUINFO_TEXT)
    family = re.search(r"cpu family\s*: (\d+)\s+model\s*: (\d+)", _CPUINFO_TEXT)
    installed = {
        f"{d.name} {d.version}" for d in distributions() if _PACKAGE_PATTERN.fullmatch(d.name)
    }
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    properties = {
        "CPU": name[1] if name else platform.machine(),
        "CPU family and model": ", ".join(family.groups()) if family else "unknown",
        "Instruction sets": ", ".join(
            _INSTRUCTION_SETS[f] for f in _INSTRUCTION_SETS if f in _CPU_FLAGS
        )
        or "unknown",
        "Threads": f"headtally {get_cpu_count()}, PyTorch {torch.get_num_threads()}",
        "Memory": f"{memory / 2**30:.0f} GiB",
        "GPU": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "none",
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Versions": ", ".join(sorted(installed)),
        "Started": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "Load average before": f"{os.getloadavg()[0]:.1f}",
    }
    if Path("/etc/nv_tegra_release").is_file():
        properties["Jetson power mode"] = " ".join(capture_output(["nvpmodel", "-q"]).split())
    return properties


def get_other_cpu_seconds() -> float:
    """Return the system's CPU time, minus that of this process and its finished children."""
    cpu_times = psutil.cpu_times()
    return float(cpu_times.user + cpu_times.nice + cpu_times.system - sum(os.times()[:4]))


def list_missing_instruction_sets() -> list[str]:
    """The instruction sets that the speed targets assume and this CPU does not report."""
    return [_INSTRUCTION_SETS[flag] for flag in _TARGET_CPU_FLAGS if flag not in _CPU_FLAGS]
