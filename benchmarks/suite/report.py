"""Write `speed.json`, `speed.md` and, if Matplotlib is installed, `speed.png`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from headtally.files import replace_atomically, write_file

from .machine import list_missing_instruction_sets
from .plan import BenchmarkPlan
from .results import Row, Section, format_cell
from .timing import SHORT_PASS_SECONDS

_MAX_OTHER_LOAD = 0.1  # cores
_TARGET_LABELS = {True: "yes", False: "**no**", None: "not measured"}


def write_report(
    directory: Path,
    machine: Mapping[str, str],
    plan: BenchmarkPlan,
    sections: Mapping[str, Section],
) -> None:
    parts = {name: asdict(section) for name, section in sections.items()}
    content = {"machine": machine, "plan": asdict(plan), "sections": parts}
    write_file(directory / "speed.json", json.dumps(content, indent=1) + "\n")
    write_file(
        directory / "speed.md", "\n\n".join(_generate_markdown(machine, plan, sections)) + "\n"
    )
    if not find_spec("matplotlib"):
        return
    from .plot import draw_figure

    timing_tables = [
        table for section in sections.values() for table in section.tables if table.timings
    ]
    title = "{CPU} ({Instruction sets}); GPU: {GPU}".format_map(machine) + f"; {plan.name} run"
    with replace_atomically(directory / "speed.png") as temporary:
        draw_figure(timing_tables, title).savefig(temporary)


def _generate_markdown(
    machine: Mapping[str, str], plan: BenchmarkPlan, sections: Mapping[str, Section]
) -> Iterator[str]:
    yield "# Speed"
    if plan.name == "quick":
        yield (
            "**This quick run is a sample.** It has few images and passes, and leaves out "
            "`torch.compile`, the tuned stock cases, HANet's INT8 and the largest images."
        )
    yield "\n".join(f"- {name}: {value}" for name, value in machine.items())
    yield (
        "Cases are interleaved. Each is set up and warmed up on training images, then makes a "
        f"first pass and {plan.repeats} warm ones. Among the cases of one network, those whose "
        f"pass is under {SHORT_PASS_SECONDS:g} s make {plan.repeats + plan.extra_repeats}. A "
        "figure is the median, with the lowest and the highest in brackets. The run took "
        f"{sum(each.seconds for each in sections.values()):.0f} s."
    )
    if (worst := max(each.disturbance for each in sections.values())) > _MAX_OTHER_LOAD:
        yield (
            f"**The machine was not idle:** in one section, other programs kept {worst:.1f} cores "
            "busy. That slows PyTorch most, and so favours headtally."
        )
    targets: list[Row] = [
        {
            "What": each.what,
            "Measured": each.figure,
            "Target": each.target,
            "Met": _TARGET_LABELS[each.met],
            "Note": each.note,
        }
        for section in sections.values()
        for each in section.checks
    ]
    if targets:
        yield "## Targets"
        if machine["GPU"] == "none" and (missing := " and ".join(list_missing_instruction_sets())):
            yield f"The speed targets are set for a CPU with {missing}, **which this one lacks**."
        yield _format_table(targets)
    for section in sections.values():
        yield f"## {section.title}"
        for table in section.tables:
            if table.title != section.title:
                yield f"### {table.title}"
            yield from (table.note, _format_table(table.rows))
        if section.error:
            yield f"**This section failed:** {format_cell(section.error)}"


def _format_table(rows: Sequence[Row]) -> str:
    columns = sorted(dict.fromkeys(name for row in rows for name in row), key="Note".__eq__)
    lines = [columns, ["---"] * len(columns)]
    lines += [[format_cell(row.get(column)) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
