"""A toy backend on ONNX's reference evaluator. docs/extending.md shows this code."""

from onnx.reference import ReferenceEvaluator

from headtally.backends.base import read_model_graphs


def list_precisions(model):
    return ["fp32"]


def open_backend(model, precision):
    return ToyBackend(read_model_graphs(model, precision), precision)


class ToyBackend:
    name = "toy"
    workers = 1
    batch_pixels = 0

    def __init__(self, graphs, precision):
        self.precision = precision
        self._evaluators = {name: ReferenceEvaluator(graph) for name, graph in graphs.items()}

    def run(self, graph, inputs, *, device_outputs=(), single_threaded=False):
        evaluator = self._evaluators[graph]
        return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))
