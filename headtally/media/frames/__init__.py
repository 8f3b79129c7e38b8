"""Decoding of video frames, damage detection and display conversion, for files and cameras."""
