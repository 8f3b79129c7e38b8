"""Evaluates a counter on labelled images through the runtime. Does not import PyTorch."""
