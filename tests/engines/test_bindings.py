"""Every use of TensorRT and CUDA, recorded on the fakes and compared with the real bindings."""

import ast
import inspect
import json
import re
import subprocess
from pathlib import Path

import pytest
from cuda.bindings import runtime as real

import headtally
from headtally.backends.cuda import bindings
from headtally.backends.tensorrt import builder, engine, logger
from headtally.engines.compiler import compile_model
from headtally.errors import HeadtallyError
from headtally.media.synthetic import draw_crowd
from tests.engines.fixtures import TOOLS, is_device_memory_freed, requires_no_gpu

# Which declared types take a value of each kind, besides the kind's own.
_ACCEPTED = {"int": {"SupportsInt"}, "bytes": {"buffer", "Buffer"}}
_ACCEPTED["tuple"] = {"List", "list", "Sequence"}  # pybind11 takes any sequence for a list


def exercise_all_paths(trt, model):
    """Execute every code path that calls either library."""
    compile_model(model, precision="fp16")
    counter = headtally.load(model.directory, precision="fp16")
    for trt.cuda.can_capture, side in ((True, 64), (False, 96)):
        for _ in range(engine.CALLS_BEFORE_CAPTURE):
            counter.count(draw_crowd(side, side))
    trt.cuda.capacity = 0
    with pytest.raises(HeadtallyError):
        counter.count(draw_crowd(512, 512))
    for trt.parses, trt.builds_engines in ((False, True), (True, False)):
        with pytest.raises(HeadtallyError):
            compile_model(model)


def describe_real_bindings(version):
    directory = TOOLS / "tensorrt" / ".".join(version.split(".")[:2])
    if not (directory / "lib").is_dir():
        pytest.skip("run .ci/engines to fetch TensorRT's bindings")
    script = Path(__file__).with_name("describe_bindings.py")
    paths = {"PYTHONPATH": str(directory), "LD_LIBRARY_PATH": str(directory / "lib")}
    python = TOOLS / "jetson/bin/python"
    return json.loads(subprocess.check_output([python, script], env=paths, timeout=120))


def parse_overloads(docstring):
    """For each signature, the type of each parameter after self, and whether it has a default."""
    for listed in re.findall(r"^(?:\d+\. )?\w*\((.*)\) -> ", docstring, re.MULTILINE):
        parameters = re.findall(r"(?:^|, )\w+: ([\w.:]+)[^,=]*(=)?", listed)[1:]
        yield [(re.split(r"[.:]", kind)[-1], bool(default)) for kind, default in parameters]


def accepts_types(docstring, kinds):
    return any(
        len(kinds) <= len(declared)
        and all(default for _, default in declared[len(kinds) :])
        and all(d in {k, *_ACCEPTED.get(k, ())} for k, (d, _) in zip(kinds, declared, strict=False))
        for declared in parse_overloads(docstring)
    )


def find_library_attributes(*modules):
    """Return each attribute that the source reads from `trt`, `cudart` or a TensorRT object."""
    holders = {"trt", "_trt", "cudart", "builder", "network", "parser", "config", "layer"}
    holders |= {"cache", "engine", "_engine", "_runtime", "_context"}

    def is_library_object(node):
        name = getattr(node, "id", None) or getattr(node, "attr", None)
        return name in holders or (
            isinstance(node, ast.Attribute) and is_library_object(node.value)
        )

    nodes = [node for each in modules for node in ast.walk(ast.parse(inspect.getsource(each)))]
    return {n.attr for n in nodes if isinstance(n, ast.Attribute) and is_library_object(n.value)}


@pytest.mark.slow
@pytest.mark.parametrize("trt", ["8.6.1", "10.3.0", "11.4.0"], indirect=True)
def test_every_tensorrt_name_and_signature_is_in_the_real_bindings(trt, density_model):
    real_names = describe_real_bindings(trt.__version__)
    exercise_all_paths(trt, density_model)
    for owner, name, kinds in trt.uses:
        full = f"{owner}.{name}".lstrip(".")
        assert full in real_names
        assert kinds is None or accepts_types(real_names[full], kinds), (
            full,
            kinds,
            real_names[full],
        )
    overriding = {"ILogger": logger.get_logger(trt)}
    if monitor := trt.builds[0][1].progress_monitor:
        overriding["IProgressMonitor"] = monitor
    for base, implementation in overriding.items():
        for name in (name for name in vars(type(implementation)) if not name.startswith("_")):
            (declared,) = parse_overloads(real_names[f"{base}.{name}"])
            assert len(declared) == len(inspect.signature(getattr(implementation, name)).parameters)
    assert all(f"DataType.{name}" in real_names for name in engine._NUMPY_TYPES)
    assert not accepts_types(real_names["IExecutionContext.set_tensor_address"], ("int", "str"))
    assert not accepts_types(real_names["IBuilderConfig.set_timing_cache"], ("ITimingCache",))


def test_bindings_check_covers_every_tensorrt_name_in_the_source(trt, density_model):
    for trt.__version__ in ("8.6.1", "10.3.0", "11.4.0"):
        trt.builds_engines, trt.cuda.capacity = True, 1e9
        exercise_all_paths(trt, density_model)
    used = {name.rstrip("=") for _, name, _ in trt.uses}
    subclassed = {"ILogger", "Severity", "IProgressMonitor", "__init__", "__version__"}
    assert find_library_attributes(builder, engine, logger) - used - subclassed == set()


@requires_no_gpu
def test_every_cuda_call_goes_through_the_real_bindings(trt, density_model):
    """The fake forwards each call to the bindings, which reject wrong names and arguments."""
    exercise_all_paths(trt, density_model)
    assert is_device_memory_freed(trt)
    functions = {
        name
        for name in find_library_attributes(bindings)
        if inspect.isroutine(getattr(real, name, None))
    }
    assert len(functions) > 15
    assert functions <= trt.cuda.calls.keys()
    with pytest.raises(TypeError):
        trt.cuda.cudaGetDeviceProperties("first")
