"""Labelled images: readers, splits and density targets. Does not import PyTorch."""

from headtally.data.loading import open_dataset
from headtally.data.samples import Dataset, Points, Sample

__all__ = ["Dataset", "Points", "Sample", "open_dataset"]
