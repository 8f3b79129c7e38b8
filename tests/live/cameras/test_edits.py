import json

import pytest

from headtally import HeadtallyError
from headtally.live.config import SetupError, StaleRevisionError, UnknownCameraError, read_config

CONFIG = (
    '# keep me\n[[cameras]]\nname = "a"\nurl = "rtsp://localhost/1"\nalerts = [{ above = 5 }]\n'
)
ZONE = {"name": "queue", "polygon": [[0, 0], [0.5, 0], [0.5, 1]]}
ZONE_ALERT = {"zone": "queue", "above": 3}


@pytest.fixture
def read_store(tmp_path):
    def read(text=CONFIG):
        (tmp_path / "cameras.toml").write_text(text)
        store = read_config(tmp_path / "cameras.toml")[1]
        store.archive_superseded_edits()
        return store

    return read


def test_edits_persist_without_touching_the_file(read_store, tmp_path):
    store = read_store()
    store.replace_setup("a", {"zones": [ZONE], "masks": [ZONE], "alerts": [ZONE_ALERT]})
    assert (tmp_path / "cameras.toml").read_text() == CONFIG
    description = read_store(CONFIG + "every = 2").describe_setup("a")
    assert description == store.describe_setup("a")
    assert (description["zones"], description["edited"]) == ([ZONE], ["zones", "masks", "alerts"])
    store.replace_setup("a", json.loads(json.dumps(description)) | {"alerts": [{"above": 5}]})
    assert read_store().describe_setup("a")["edited"] == ["zones", "masks"]


def test_a_later_change_of_the_file_replaces_only_that_section(read_store, tmp_path):
    read_store().replace_setup("a", {"zones": [ZONE], "alerts": [ZONE_ALERT]})
    for above in (9, 5):  # the edit does not return when the file is reverted
        setup = read_store(CONFIG.replace("5", str(above))).setups["a"]
        assert (setup.zones[0].name, setup.alerts[0].above) == ("queue", above)
    archive = json.loads((tmp_path / "cameras.history" / "edits.superseded.json").read_text())
    assert archive["cameras"]["a"]["alerts"]["value"][0]["zone"] == "queue"


def test_the_file_may_use_a_drawn_zone_and_a_removed_camera_keeps_its_edits(read_store):
    read_store().replace_setup("a", {"zones": [ZONE]})
    read_store(CONFIG.replace('"a"', '"b"')).replace_setup("b", {"alerts": []})
    assert read_store(CONFIG.replace("5", '5, zone = "queue"')).setups["a"].alerts[0].zone
    with pytest.raises(HeadtallyError, match=r"zones that the page stored in .*edits\.json"):
        read_store(CONFIG.replace("5", '5, zone = "gate"'))


@pytest.mark.parametrize(
    ("values", "section", "index", "message"),
    [
        ([], None, None, "must be an object"),
        ({"url": "rtsp://localhost/2"}, None, None, "must be an object"),
        ({"zones": None}, "zones", None, "must be a list"),
        ({"masks": [ZONE] * 101}, "masks", None, "at most 100"),
        ({"zones": [ZONE, ZONE]}, "zones", 1, "two zones"),
        ({"masks": [ZONE | {"polygon": [[0, 0], [9, 0], [1, 1]]}]}, "masks", 0, "fractions"),
        ({"alerts": [{"above": float("nan")}]}, "alerts", 0, "must be a number"),
        ({"alerts": [{"above": 1}, ZONE_ALERT]}, "alerts", 1, "zone 'queue'"),
        ({"zones": [ZONE], "alerts": [ZONE_ALERT | {"on": "density"}]}, "alerts", 0, "area_m2"),
    ],
)
def test_invalid_edit_is_located_and_changes_nothing(read_store, values, section, index, message):
    store = read_store()
    before = store.describe_setup("a")
    with pytest.raises(SetupError, match=message) as raised:
        store.replace_setup("a", values)
    assert (raised.value.section, raised.value.index) == (section, index)
    assert store.describe_setup("a") == read_store().describe_setup("a") == before


def test_stale_unknown_and_unstorable_edits_are_refused(read_store, tmp_path):
    store = read_store()
    revision = store.describe_setup("a")["revision"]
    (tmp_path / "cameras.history").touch()
    with pytest.raises(HeadtallyError, match="cannot store the edits"):
        store.replace_setup("a", {"zones": [ZONE]})
    (tmp_path / "cameras.history").unlink()
    store.replace_setup("a", {"revision": revision, "masks": [ZONE]})
    with pytest.raises(StaleRevisionError):
        store.replace_setup("a", {"revision": revision, "masks": []})
    with pytest.raises(UnknownCameraError):
        store.replace_setup("b", {})
    assert store.describe_setup("a")["edited"] == ["masks"]


def test_damaged_edits_are_reported_and_kept(read_store, tmp_path):
    read_store().replace_setup("a", {"zones": [ZONE]})
    (path := tmp_path / "cameras.history" / "edits.json").write_text("{")
    with pytest.raises(HeadtallyError, match="repair or delete"):
        read_store()
    assert path.read_text() == "{"
