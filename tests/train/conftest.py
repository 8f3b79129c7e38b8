import pytest

from headtally.data import open_dataset
from tests.data.files import write_camera_dataset


@pytest.fixture(scope="session")
def spot_dataset(tmp_path_factory):
    return open_dataset(write_camera_dataset(tmp_path_factory.mktemp("data") / "spots"))
