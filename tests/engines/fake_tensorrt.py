"""A fake for `tensorrt`, whose engines run their ONNX graph on the fake device.

It has only what headtally uses, and records each use, for `test_bindings` to compare with the real
bindings. An engine here is a line of JSON and then the graph.
"""

import enum
import functools
import json
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np

from headtally.backends.onnxruntime import create_cpu_session

_TYPES = {"tensor(float)": "FLOAT", "tensor(int32)": "INT32", "tensor(uint8)": "UINT8"}
_NUMPY = {"FLOAT": "float32", "INT32": "int32", "UINT8": "uint8"}
_ENUMS = {
    "BuilderFlag": "FP16 TF32 OBEY_PRECISION_CONSTRAINTS",
    "NetworkDefinitionCreationFlag": "EXPLICIT_BATCH STRONGLY_TYPED",
    "DataType": "FLOAT INT32 UINT8",
    "TensorFormat": "LINEAR",
    "TensorIOMode": "INPUT OUTPUT",
}
_session = functools.lru_cache(8)(lambda graph: create_cpu_session(graph, 1))


class RecordingProxy:
    """Records (owner, name, arguments) per call, and (owner, name, None) per attribute access."""

    def __init__(self, uses, target, owner):
        vars(self).update(_uses=uses, _target=target, _owner=owner)

    def __getattr__(self, name):
        value = getattr(self._target, name)
        self._uses.add((self._owner, name, None))
        if isinstance(value, enum.EnumMeta):
            return RecordingProxy(self._uses, value, f"{self._owner}.{name}".lstrip("."))
        if not callable(value):
            return value

        def call(*arguments):
            kinds = tuple(_get_type_name(each) for each in arguments)
            self._uses.add((self._owner, name, kinds))
            result = value(*(getattr(each, "_target", each) for each in arguments))
            is_fake = type(result).__module__ == __name__ and type(result) is not Dims
            if is_fake and not isinstance(result, enum.Enum):
                return RecordingProxy(self._uses, result, type(result).__name__)
            return result

        return call

    def __setattr__(self, name, value):
        self._uses.add((self._owner, f"{name}=", (_get_type_name(value),)))
        setattr(self._target, name, value)


def _get_type_name(value):
    if isinstance(value, RecordingProxy):
        return value._owner
    bases = [each.__name__ for each in type(value).__mro__]
    return next((name for name in ("ILogger", "IProgressMonitor") if name in bases), bases[0])


class Dims(tuple):
    pass


class FakeTensorRt(ModuleType):
    """`builds` records each build's network and config. The other attributes inject failures."""

    def __init__(self, cuda, version):
        super().__init__("tensorrt")
        self.__spec__, self.__version__ = ModuleSpec("tensorrt", None), version
        self.cuda, self.uses, self.builds = cuda, set(), []
        self.parses = self.builds_engines = self.runs = True
        self.gain = {}
        """The factor on an engine's outputs, by precision."""
        self.enums = {k: enum.IntEnum(k, v, start=0) for k, v in _ENUMS.items()}
        severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO", start=0)
        severity_proxy = RecordingProxy(self.uses, severity, "ILogger.Severity")
        self.ILogger = type("ILogger", (), {"Severity": severity_proxy})
        self.IProgressMonitor = type("IProgressMonitor", (), {})
        factories = {each.__name__: functools.partial(each, self) for each in (Builder, Runtime)}
        names = self.enums | factories | {"Dims": Dims, "OnnxParser": OnnxParser}
        self._names = RecordingProxy(self.uses, type("Names", (), names), "")

    def __getattr__(self, name):
        return getattr(self._names, name)

    def serialize_engine(self, graph, shapes, version=None, precision="fp32"):
        """Return what `trtexec` would write. `shapes` has each input's min, opt and max."""
        header = {"version": version or self.__version__, "length": len(graph), "shapes": shapes}
        return json.dumps(header | {"precision": precision}).encode() + b"\n" + graph


class Builder:
    def __init__(self, trt, logger):
        self.trt, self.logger = trt, logger

    def create_network(self, flags):
        return INetworkDefinition(self.trt, flags)

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        self.trt.builds.append((network, config))
        if monitor := config.progress_monitor:
            monitor.phase_start("all", None, 2)
            monitor.phase_start("part", "all", 2)
            monitor.step_complete("part", 0)
            monitor.phase_finish("part")
            monitor.step_complete("all", 1)
            monitor.phase_finish("all")
        if not self.trt.builds_engines:
            return self.logger.log(1, "out of memory")
        config.cache.content += b"timed;"
        precision = "fp16" if network.layers[1:] else "fp32"
        return self.trt.serialize_engine(network.graph, config.shapes, precision=precision)


class INetworkDefinition:
    def __init__(self, trt, flags):
        self.trt, self.flags = trt, flags

    def get_layer(self, index):
        return self.layers[index]


class ILayer:
    num_outputs, precision, output_type = 1, None, None

    def __init__(self, name):
        self.name = name

    def set_output_type(self, index, dtype):
        self.output_type = dtype


class OnnxParser:
    num_errors = 1

    def __init__(self, network, logger):
        self.network = network

    def parse(self, graph):
        fp32_layers = _session(graph).get_modelmeta().custom_metadata_map.get("fp32_layers", "")
        layers = [ILayer(name) for name in ("plain", *fp32_layers.split(",")) if name]
        vars(self.network).update(graph=graph, layers=layers, num_layers=len(layers))
        return self.network.trt.parses

    def get_error(self, index):
        return ParserError()


class ParserError:
    def desc(self):
        return "no such operator"


class IBuilderConfig:
    def __init__(self):
        self.flags, self.shapes, self.progress_monitor = {"TF32"}, {}, None

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def clear_flag(self, flag):
        self.flags.discard(flag.name)

    def add_optimization_profile(self, profile):
        self.shapes = profile.shapes
        return 0

    def create_timing_cache(self, content):
        return None if content.replace(b"timed;", b"") else ITimingCache(content)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return True


class ITimingCache:
    def __init__(self, content):
        self.content = content

    def serialize(self):
        return self.content


class IOptimizationProfile:
    def __init__(self):
        self.shapes = {}

    def set_shape(self, name, minimum, optimum, maximum):
        self.shapes[name] = [minimum, optimum, maximum]


class Runtime:
    def __init__(self, trt, logger):
        trt.cuda.check(trt.cuda.calls["cudaGetDeviceCount"], "TensorRT crashes without a driver")
        self.trt, self.logger = trt, logger

    def deserialize_cuda_engine(self, content):
        line, _, graph = content.partition(b"\n")
        header = json.loads(line) if graph and line.startswith(b"{") else {}
        if header.get("length") != len(graph):
            return self.logger.log(1, "Serialization assertion failed")
        if header["version"] != self.trt.__version__:
            return self.logger.log(1, f"Serialized Engine Version: {header['version']}")
        return ICudaEngine(self.trt, _session(graph), header)


class ICudaEngine:
    def __init__(self, trt, session, header):
        self.trt, self.session, self.header, self.contexts = trt, session, header, 0
        self.inputs = [each.name for each in session.get_inputs()]
        self.tensors = {e.name: e for e in (*session.get_outputs(), *session.get_inputs())}
        self.num_io_tensors = len(self.tensors)

    def create_execution_context(self):
        self.contexts += 1
        self.trt.cuda.check(self.contexts == 1, "TensorRT 8 gives a profile to one context")
        return IExecutionContext(self)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_dtype(self, name):
        return self.trt.enums["DataType"][_TYPES[self.tensors[name].type]]

    def get_tensor_format(self, name):
        return self.trt.enums["TensorFormat"].LINEAR

    def get_tensor_mode(self, name):
        return self.trt.enums["TensorIOMode"]["INPUT" if name in self.inputs else "OUTPUT"]

    def get_tensor_shape(self, name):
        minimum, _, maximum = self.get_tensor_profile_shape(name, 0)
        return Dims(low if low == high else -1 for low, high in zip(minimum, maximum, strict=True))

    def get_tensor_profile_shape(self, name, index):
        ones = [n if isinstance(n, int) else 1 for n in self.tensors[name].shape]
        return [Dims(each) for each in self.header["shapes"].get(name, [ones] * 3)]


class IExecutionContext:
    def __init__(self, engine):
        self.engine, self.cuda = engine, engine.trt.cuda
        self.shapes, self.addresses, self.outputs = {}, {}, None
        self.changes, self.warm = 0, False

    def _mark_changed(self):
        self.cuda.check(not self.cuda.is_pending(id(self)), "a context changed while it runs")
        self.changes, self.warm = self.changes + 1, False

    def set_input_shape(self, name, shape):
        self._mark_changed()
        minimum, _, maximum = self.engine.get_tensor_profile_shape(name, 0)
        self.shapes[name], self.outputs = shape, None
        return all(low <= n <= high for low, n, high in zip(minimum, shape, maximum, strict=True))

    def get_tensor_shape(self, name):
        if name in self.engine.inputs:
            return self.shapes[name]
        if self.outputs is None:
            self.outputs = _infer_output_shapes(self.engine.session, tuple(self.shapes.items()))
        return self.outputs[name]

    def set_tensor_address(self, name, address):
        self._mark_changed()
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        engine, changes = self.engine, self.changes
        self.cuda.check(self.warm or stream not in self.cuda.capturing, "recorded before any run")
        self.warm = True

        def get_tensor(name):
            dtype = _NUMPY[_TYPES[engine.tensors[name].type]]
            return self.cuda.get_array(self.addresses[name], self.get_tensor_shape(name), dtype)

        def compute():
            self.cuda.check(changes == self.changes, "a CUDA graph of a context that has changed")
            names = [name for name in engine.tensors if name not in engine.inputs]
            values = engine.session.run(names, {name: get_tensor(name) for name in engine.inputs})
            for name, value in zip(names, values, strict=True):
                get_tensor(name)[...] = value * engine.trt.gain.get(engine.header["precision"], 1)

        if engine.trt.runs:
            self.cuda.enqueue(stream, compute, {id(self), *self.addresses.values()})
        return engine.trt.runs


@functools.lru_cache(64)
def _infer_output_shapes(session, shapes):
    types = {each.name: _NUMPY[_TYPES[each.type]] for each in session.get_inputs()}
    values = session.run(None, {name: np.zeros(shape, types[name]) for name, shape in shapes})
    return {e.name: Dims(v.shape) for e, v in zip(session.get_outputs(), values, strict=True)}
