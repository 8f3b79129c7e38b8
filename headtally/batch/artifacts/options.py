"""Which artifacts to write, and the stages that write them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from headtally.batch.artifacts import records
from headtally.batch.artifacts.tagged_directory import DENSITY_SUFFIXES, TaggedDirectory
from headtally.batch.items import CountedItem, Job
from headtally.geometry.zones import Zone
from headtally.media.discovery import HEATMAP_SUFFIXES

PrelabelFormat: TypeAlias = Literal["cvat", "label-studio", "labelme"]


@dataclass(frozen=True)
class ArtifactOptions:
    """An output directory for each artifact, or None."""

    heatmaps: Path | None = None
    density_maps: Path | None = None
    report: Path | None = None
    prelabels: Path | None = None
    blur_heads: bool = False
    """It applies to `heatmaps` and `report`."""

    @property
    def needs_images(self) -> bool:
        return bool(self.heatmaps or self.report or self.prelabels)

    @property
    def needs_points(self) -> bool:
        return bool(self.blur_heads or self.report or self.prelabels)

    @property
    def needs_all_frames(self) -> bool:
        """A video's artifacts cannot be appended to, so a resumed video restarts at frame 0."""
        return self.needs_images or bool(self.density_maps)

    def create_jobs(self, sources: Iterable[str], settings: Mapping[str, object]) -> Iterator[Job]:
        """Name each source's artifacts. `settings` are all the values that affect its counts."""
        heatmaps = self.heatmaps and TaggedDirectory(self.heatmaps, HEATMAP_SUFFIXES)
        densities = self.density_maps and TaggedDirectory(self.density_maps, DENSITY_SUFFIXES)
        for source in sources:
            yield Job(
                source,
                heatmaps.reserve_name(source) if heatmaps else "",
                densities.reserve_name(source) if densities else "",
                records.build_record_name(source, settings, self.blur_heads)
                if self.report or self.prelabels
                else "",
            )

    def has_records(self, job: Job) -> bool:
        """Whether the report and the pre-labels, if requested, can include `job`."""
        directories = [
            parent / name
            for parent, name in (
                (self.report, records.REPORT_DIRECTORY),
                (self.prelabels, records.PRELABEL_DIRECTORY),
            )
            if parent
        ]
        return all(records.get_record_path(directory, job).is_file() for directory in directories)

    def write_items(
        self, items: Iterable[CountedItem], zones: Sequence[Zone], base_directory: str
    ) -> Iterable[CountedItem]:
        """Pass `items` through, writing their artifacts."""
        if not self.needs_all_frames:
            return items
        from headtally.batch.artifacts import maps, prelabels, report  # these import OpenCV

        if self.density_maps:
            items = maps.write_density_maps(items, Path(base_directory, self.density_maps))
        if self.prelabels:
            items = prelabels.write_records(items, Path(base_directory, self.prelabels))
        if self.blur_heads:
            items = maps.blur_images(items)
        if self.heatmaps:
            items = maps.write_heatmaps(items, Path(base_directory, self.heatmaps), zones)
        if self.report:
            items = report.write_records(items, Path(base_directory, self.report), zones)
        return items
