"""Building, storing and running TensorRT engines. Importing it needs no NVIDIA package."""
