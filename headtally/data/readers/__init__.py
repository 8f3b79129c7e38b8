"""Readers for label file formats, and format detection."""
