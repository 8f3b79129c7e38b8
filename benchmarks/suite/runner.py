"""The table of report sections, and the loop that runs them."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from .context import BenchmarkContext
from .machine import DEVICE, describe_machine, get_other_cpu_seconds
from .report import write_report
from .results import Check, Section, Table, format_root_cause
from .sections.baselines import time_installable_baselines, time_paper_baselines
from .sections.drift import measure_default_drift
from .sections.latency import measure_overhead, time_image_sizes
from .sections.models import describe_models
from .sections.peak import measure_peak_utilization
from .sections.processes import measure_cold_start_and_memory
from .sections.runtimes import compare_runtimes
from .sections.training import time_training_step

SECTIONS: dict[str, tuple[str, Callable[[BenchmarkContext], Iterator[Table | Check]]]] = {
    "models": ("The models", describe_models),
    "installed": ("What users install today", time_installable_baselines),
    "paper": ("The PRM paper's timing table", time_paper_baselines),
    "hanet-lite": ("hanet-lite on other runtimes", partial(compare_runtimes, "hanet-lite")),
    "prm-lite": ("prm-lite on other runtimes", partial(compare_runtimes, "prm-lite")),
    "hanet": ("hanet on other runtimes", partial(compare_runtimes, "hanet")),
    "prm": ("prm on other runtimes", partial(compare_runtimes, "prm")),
    "drift": ("Drift of the default precision", measure_default_drift),
    "overhead": ("Pipeline overhead", measure_overhead),
    "sizes": ("Latency and throughput", time_image_sizes),
    "processes": ("Cold start and memory", measure_cold_start_and_memory),
    "peak": ("Arithmetic and the hardware's peak", measure_peak_utilization),
    "training": ("A training step", time_training_step),
}

log = logging.getLogger(__name__)


def run_sections(
    context: BenchmarkContext, names: Sequence[str], output: Path
) -> dict[str, Section]:
    """Run the sections, rewriting the report after each.

    A section that fails keeps its partial results, and the remaining sections still run.
    """
    machine, sections = describe_machine(), {}
    for name in names:
        title, measure = SECTIONS[name]
        log.info("%s", title)
        # A first pass must start with an empty cache. GPU engines take too long to rebuild.
        if DEVICE.type == "cpu":
            os.environ.update(context.create_cold_environment())
        sections[name] = _collect_section(title, measure(context))
        log.info("  took %.0f s", sections[name].seconds)
        write_report(output, machine, context.plan, sections)
    return sections


def _collect_section(title: str, results: Iterable[Table | Check]) -> Section:
    section, started, other_cpu_seconds = (
        Section(title),
        time.perf_counter(),
        get_other_cpu_seconds(),
    )
    try:
        for result in results:
            if isinstance(result, Table):
                section.tables.append(result)
            else:
                section.checks.append(result)
    except Exception as error:
        section.error = format_root_cause(error)
        log.warning("%s failed: %s", title, section.error)
    section.seconds = time.perf_counter() - started
    section.disturbance = (get_other_cpu_seconds() - other_cpu_seconds) / max(section.seconds, 1)
    return section
