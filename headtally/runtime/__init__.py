"""The single counting path: decode, tile, backend, density map, total. No PyTorch."""
