"""Building TensorRT engines from a model directory, without PyTorch."""
