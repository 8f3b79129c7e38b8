import pytest
import timm

from headtally import HeadtallyError
from headtally.models import create


@pytest.mark.parametrize("error_type", [OSError, OverflowError, RuntimeError])
@pytest.mark.parametrize("name", ["hanet", "hanet-lite"])
def test_failed_download_gives_one_message(name, error_type, monkeypatch):
    def raise_error(*arguments, **options):
        raise error_type

    monkeypatch.setattr(timm, "create_model", raise_error)
    with pytest.raises(HeadtallyError, match=f"could not be downloaded.*{error_type.__name__}"):
        create(name, pretrained=True)
    with pytest.raises(error_type):
        create(name)
