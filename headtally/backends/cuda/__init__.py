"""Code shared by the GPU backends and the engine builder. Importing it needs no NVIDIA package."""
