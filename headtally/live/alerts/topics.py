"""The MQTT topics, and the messages that announce them to Home Assistant.

See https://www.home-assistant.io/integrations/mqtt/#mqtt-discovery.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from headtally import __version__
from headtally.geometry.zones import Zone
from headtally.live.alerts.latches import AlertKey
from headtally.live.alerts.settings import CAMERA_ALERT, CameraSettings, MqttConfig
from headtally.output.rows import Row


def build_status_topic(prefix: str) -> str:
    return f"{prefix}/status"


def build_topic(prefix: str, *levels: str) -> str:
    return "/".join([prefix, *map(escape_topic_level, levels)])


def build_alert_topic(prefix: str, key: AlertKey) -> str:
    return build_topic(prefix, key[0], "alerts", key[1])


def escape_topic_level(name: str) -> str:
    """Percent-encode the characters that MQTT reserves or forbids in a topic level."""
    escaped = re.sub(r"[%/+#$]", lambda special: quote(special[0], safe=""), name)
    return "".join(c if c.isprintable() else quote(c) for c in escaped)


def build_identifier(*names: str) -> str:
    """Return 23 alphanumeric characters: valid as a client ID on any broker, and as a unique ID."""
    return "headtally" + hashlib.sha256(json.dumps(names).encode()).hexdigest()[:14]


def build_discovery_messages(
    settings: MqttConfig, camera: CameraSettings, zones: Sequence[Zone]
) -> dict[str, str]:
    """Return the retained payload of each topic: one device, with an entity for each value."""
    device = {
        "identifiers": [build_identifier(settings.topic, camera.name)],
        "name": camera.name,
        "model": "headtally",
        "sw_version": __version__,
    }
    messages = {}
    for component, key, entity in _generate_entities(settings.topic, camera, zones):
        unique_id = build_identifier(settings.topic, camera.name, component, key)
        messages[f"{settings.discovery_prefix}/{component}/{unique_id}/config"] = json.dumps(
            {
                **entity,
                "unique_id": unique_id,
                "availability_topic": build_status_topic(settings.topic),
                "device": device,
                "origin": {"name": "headtally", "sw_version": __version__},
            }
        )
    return messages


def _generate_entities(
    prefix: str, camera: CameraSettings, zones: Sequence[Zone]
) -> Iterator[tuple[str, str, Row]]:
    """Yield each entity's component, a key that is unique in the component, and its settings."""
    sensors = [("People", "['count']", "people")]
    for zone in zones:
        subscript = f"[{_quote_template_string(zone.name)}]"
        sensors.append((f"{zone.name} people", f"['zones']{subscript}", "people"))
        if zone.area_m2:
            sensors.append((f"{zone.name} density", f"['density']{subscript}", "people/m²"))
    for name, subscripts, unit in sensors:
        sensor = {
            "name": name,
            "state_topic": build_topic(prefix, camera.name, "count"),
            # A null count renders as "None", which sets the state to unknown.
            "value_template": f"{{{{ value_json{subscripts} }}}}",
            "unit_of_measurement": unit,
            "state_class": "measurement",
            "icon": "mdi:account-group",
        }
        yield "sensor", subscripts, sensor
    for alert in (*(rule.label for rule in camera.alerts), CAMERA_ALERT):
        topic = build_alert_topic(prefix, (camera.name, alert))
        binary_sensor = {
            "name": "Camera fault" if alert == CAMERA_ALERT else alert,
            "state_topic": topic,
            "value_template": "{{ 'ON' if value_json['state'] == 'firing' else 'OFF' }}",
            "json_attributes_topic": topic,
            "device_class": "problem",
        }
        yield "binary_sensor", alert, binary_sensor
    if any(rule.snapshot for rule in camera.alerts):
        topic = build_topic(prefix, camera.name, "snapshot")
        yield "image", "snapshot", {"name": "Snapshot", "image_topic": topic}


def _quote_template_string(text: str) -> str:
    """Return a Jinja string literal that contains no template syntax."""
    return "'" + re.sub(r"[^A-Za-z0-9 _-]", lambda match: f"\\U{ord(match[0]):08x}", text) + "'"
