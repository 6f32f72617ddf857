"""A store's settings, from a JSON file or from the environment."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvferry import _native

_SETTINGS = {setting.name: setting for setting in _native.Setting.all()}

DEFAULT_GLOBAL_SEGMENT_SIZE: int = _SETTINGS["global_segment_size"].default_in("file")
DEFAULT_LOCAL_BUFFER_SIZE: int = _SETTINGS["local_buffer_size"].default_in("file")


@dataclass
class MooncakeConfig:
    """What `MooncakeDistributedStore.setup` needs. A bad value is a `ValueError` that names it."""

    local_hostname: str
    metadata_server: str
    global_segment_size: int
    local_buffer_size: int
    protocol: str
    device_name: str
    master_server_address: str
    enable_ssd_offload: bool = False
    ssd_offload_path: str = ""
    tenant_id: str = "default"
    enable_client_http_server: bool = False
    client_http_port: int = 9300

    def __post_init__(self) -> None:
        for name, setting in _SETTINGS.items():
            setattr(self, name, setting.parse(getattr(self, name)))

    @staticmethod
    def from_file(file_path: str | os.PathLike[str]) -> MooncakeConfig:
        try:
            settings = json.loads(Path(file_path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{os.fspath(file_path)!r} is not valid JSON: {error}") from error
        if not isinstance(settings, dict):
            raise ValueError(f"{os.fspath(file_path)!r} must hold one JSON object")
        return _from_values(settings, "file")

    @staticmethod
    def load_from_env() -> MooncakeConfig:
        """From the file of `MOONCAKE_CONFIG_PATH`, or else from a variable for each setting."""
        if path := os.environ.get("MOONCAKE_CONFIG_PATH", "").strip():
            return MooncakeConfig.from_file(path)
        values = {name: os.environ.get(it.variable, "").strip() for name, it in _SETTINGS.items()}
        if not values["master_server_address"]:
            raise ValueError("neither MOONCAKE_CONFIG_PATH nor MOONCAKE_MASTER is set")
        return _from_values({name: value or None for name, value in values.items()}, "environment")


def _from_values(
    values: Mapping[str, object], source: Literal["file", "environment"]
) -> MooncakeConfig:
    # Other names are ignored, since callers keep settings of their own in the same file.
    arguments = {name: setting.default_in(source) for name, setting in _SETTINGS.items()}
    arguments |= {name: values[name] for name in _SETTINGS if values.get(name) is not None}
    return MooncakeConfig(**arguments)
