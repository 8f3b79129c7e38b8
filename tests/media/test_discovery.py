from pathlib import Path

from headtally.media.discovery import find_images, find_media, get_length_sort_key, walk_directory


def get_names(paths):
    return [Path(path).name for path in paths]


def test_both_sort_orders(tmp_path):
    for name in ("a10", "a2", "b", "B3", ".hidden"):
        (tmp_path / name).touch()
    assert get_names(walk_directory(tmp_path)) == ["a2", "a10", "b", "B3"]
    assert get_names(walk_directory(tmp_path, get_length_sort_key)) == ["b", "B3", "a2", "a10"]


def test_unsupported_formats_are_listed_only_for_counting(tmp_path):
    for name in ("a.dng", "a.heatmap.jpg", "a.jpg", "a.mp4", "a.txt"):
        (tmp_path / name).touch()
    assert get_names(find_images([tmp_path])) == ["a.jpg"]
    assert get_names(find_media([tmp_path])) == ["a.dng", "a.jpg", "a.mp4"]
