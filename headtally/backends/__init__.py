"""Inference backends and their registry. No PyTorch."""
