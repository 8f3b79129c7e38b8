"""The artifacts that cover all inputs: checked before counting, and assembled after it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from headtally import __version__
from headtally.batch.artifacts import report
from headtally.batch.artifacts.options import PrelabelFormat
from headtally.batch.artifacts.prelabels import PrelabelDirectory
from headtally.batch.counter_options import CounterOptions, compute_verifier_version
from headtally.batch.items import Job
from headtally.batch.jobs import JobOptions
from headtally.errors import HeadtallyError
from headtally.output.rows import escape_control_characters
from headtally.runtime.counter import Counter


@contextmanager
def assemble_artifacts(
    jobs: Sequence[Job],
    options: JobOptions,
    prelabel_format: PrelabelFormat,
    counter_options: CounterOptions,
    counter: Counter,
) -> Iterator[None]:
    """Write the pre-labels and the report of `jobs` after the block, which must count them."""
    artifacts = options.artifacts
    details = _describe_settings(options, counter_options, counter)
    prelabels = artifacts.prelabels and PrelabelDirectory(artifacts.prelabels, prelabel_format)
    if artifacts.report:
        report.check_directory(artifacts.report, artifacts.blur_heads)
    if artifacts.report and artifacts.blur_heads:
        for flag, path in (
            ("--prelabels", artifacts.prelabels),
            ("--heatmaps", artifacts.heatmaps),
        ):
            if path and path.resolve().is_relative_to(artifacts.report.resolve()):
                raise HeadtallyError(f"with --blur-heads, {flag} must be outside --report")
        report.delete_unblurred_files(artifacts.report, jobs)
    for directory in filter(None, (artifacts.report, artifacts.prelabels)):
        directory.mkdir(parents=True, exist_ok=True)
    yield
    if prelabels:
        provenance = f"model-labelled by {details['Model']} {counter.card.weights[:12]}"
        prelabels.write_labels(jobs, escape_control_characters(provenance))
    if artifacts.report:
        report.write_page(artifacts.report, jobs, details, artifacts.blur_heads)


def _describe_settings(
    options: JobOptions, counter_options: CounterOptions, counter: Counter
) -> Mapping[str, str]:
    name, architecture = (
        Path(os.path.abspath(counter_options.model)).name,
        counter.card.architecture,
    )
    details = {
        "Model": name if name == architecture else f"{name} ({architecture})",
        "Weights SHA-256": counter.card.weights,
        "Software": f"headtally {__version__}, {counter.backend.name}, {counter.backend.precision}",
        "Verifier": compute_verifier_version(counter) if counter_options.verify else "off",
        "Scale": f"{counter_options.scale:g}",
    }
    if options.aspect:
        details["Aspect ratio"] = f"{options.aspect.numerator}:{options.aspect.denominator}"
    if options.every:
        details["Video sampling"] = f"one frame every {options.every:g} s"
    return details
