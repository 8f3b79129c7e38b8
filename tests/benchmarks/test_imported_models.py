import pytest

from benchmarks.suite.context import BenchmarkContext
from benchmarks.suite.plan import QUICK
from benchmarks.suite.timing import time_interleaved
from headtally.data import open_dataset
from headtally.export import import_model
from headtally.media.images import read_image
from tests.export.importing.networks import CSRNet, compute_reference_count, create_network


def test_imported_model_is_timed_under_its_own_name(synthetic_data_directory, tmp_path):
    network, directory = create_network(CSRNet, load_weights=True), tmp_path / "model"
    import_model(network, directory, preprocess="imagenet", precision="fp32")
    context = BenchmarkContext(QUICK, open_dataset(synthetic_data_directory), tmp_path, [directory])
    name, images = f"imported:CSRNet ({directory})", context.sample_images("lite")
    assert name in context.list_trained_models()
    (timing,) = time_interleaved([context.create_library_case(name, name, images)], images[:1], 0)
    expected = [compute_reference_count(network, read_image(path).copy()) for path in images]
    assert timing.counts == pytest.approx(expected, rel=1e-3)
    parameter_count = sum(each.numel() for each in network.parameters())
    assert context.count_parameters(name) == pytest.approx(parameter_count, rel=0.02)
