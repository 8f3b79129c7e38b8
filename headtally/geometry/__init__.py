"""Tiles, patches and zones."""
