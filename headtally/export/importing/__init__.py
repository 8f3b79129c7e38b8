"""Imports any density network, from PyTorch code or an ONNX file, as a model directory.

The network becomes one float ONNX graph (a `Source`), its `Geometry` is measured by running it, and
`adapter` wraps it in the runtime's graph contract. From there it is exported like any other.
"""
