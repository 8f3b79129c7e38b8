import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from benchmarks.suite.context import BenchmarkContext
from benchmarks.suite.plan import QUICK
from headtally.data import open_dataset
from headtally.media.synthetic import draw_crowd

SIZES = [(96, 64), (300, 130), (128, 96), (160, 120)]


@pytest.fixture(scope="session")
def synthetic_data_directory(tmp_path_factory):
    """Synthetic scenes in the ShanghaiTech layout."""
    root = tmp_path_factory.mktemp("ShanghaiTech")
    for part in ("part_A", "part_B"):
        for split in ("train_data", "test_data"):
            images, labels = root / part / split / "images", root / part / split / "ground-truth"
            images.mkdir(parents=True)
            labels.mkdir()
            for number, size in enumerate(SIZES, 1):
                Image.fromarray(draw_crowd(*size)).save(images / f"IMG_{number}.jpg")
                info = np.empty((1, 1), object)
                info[0, 0] = {"location": np.full((number, 2), 9.0), "number": number}
                savemat(labels / f"GT_IMG_{number}.mat", {"image_info": info})
    return root


@pytest.fixture(scope="session")
def context(synthetic_data_directory, tmp_path_factory):
    return BenchmarkContext(
        QUICK, open_dataset(synthetic_data_directory), tmp_path_factory.mktemp("scratch")
    )
