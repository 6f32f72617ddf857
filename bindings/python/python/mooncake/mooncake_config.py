"""A store's settings, from a JSON file or from the environment."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from kvferry import _native

DEFAULT_GLOBAL_SEGMENT_SIZE = 3355443200
DEFAULT_LOCAL_BUFFER_SIZE = 1 << 30

_TRUE, _FALSE = ("true", "1", "yes", "on", "enable"), ("false", "0", "no", "off", "disable")
_VARIABLES = {
    "master_server_address": "MOONCAKE_MASTER",
    "local_hostname": "MOONCAKE_LOCAL_HOSTNAME",
    "metadata_server": "MOONCAKE_TE_META_DATA_SERVER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
    "local_buffer_size": "MOONCAKE_LOCAL_BUFFER_SIZE",
    "protocol": "MOONCAKE_PROTOCOL",
    "device_name": "MOONCAKE_DEVICE",
    "enable_ssd_offload": "MOONCAKE_OFFLOAD_ENABLED",
    "ssd_offload_path": "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH",
    "tenant_id": "MOONCAKE_TENANT_ID",
    "enable_client_http_server": "MOONCAKE_ENABLE_CLIENT_HTTP_SERVER",
    "client_http_port": "MOONCAKE_CLIENT_HTTP_PORT",
}
_DEFAULTS = {
    "global_segment_size": DEFAULT_GLOBAL_SEGMENT_SIZE,
    "local_buffer_size": DEFAULT_LOCAL_BUFFER_SIZE,
    "protocol": "tcp",
    "device_name": "",
}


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
        parsers = {"str": _parse_text, "int": _parse_segment_size, "bool": _parse_bool}
        for field in fields(self):
            try:
                setattr(self, field.name, parsers[str(field.type)](getattr(self, field.name)))
            except ValueError as error:
                raise ValueError(f"{field.name} is wrong: {error}") from None
        for name in ("local_hostname", "metadata_server", "master_server_address", "protocol"):
            if not getattr(self, name):
                raise ValueError(f"{name} is missing or blank")
        self.protocol = self.protocol.lower()

    @staticmethod
    def from_file(file_path: str | os.PathLike[str]) -> MooncakeConfig:
        try:
            settings = json.loads(Path(file_path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{os.fspath(file_path)!r} is not valid JSON: {error}") from error
        if not isinstance(settings, dict):
            raise ValueError(f"{os.fspath(file_path)!r} must hold one JSON object")
        return _from_settings(settings)

    @staticmethod
    def load_from_env() -> MooncakeConfig:
        """From the file of `MOONCAKE_CONFIG_PATH`, or else from a variable for each setting."""
        if path := os.environ.get("MOONCAKE_CONFIG_PATH", "").strip():
            return MooncakeConfig.from_file(path)
        values = {name: os.environ.get(each, "").strip() for name, each in _VARIABLES.items()}
        if not values["master_server_address"]:
            raise ValueError("neither MOONCAKE_CONFIG_PATH nor MOONCAKE_MASTER is set")
        defaults = {"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE"}
        return _from_settings(defaults | {name: value for name, value in values.items() if value})


def _from_settings(settings: Mapping[str, object]) -> MooncakeConfig:
    required = dict.fromkeys(["local_hostname", "metadata_server", "master_server_address"], "")
    # Callers keep settings of their own in the same file.
    known = {name: settings[name] for name in _VARIABLES if settings.get(name) is not None}
    arguments: dict[str, Any] = {**required, **_DEFAULTS, **known}
    return MooncakeConfig(**arguments)


def _parse_text(value: object) -> str:
    if not isinstance(value, str | None):
        raise ValueError(f"{value!r} is no text")
    return (value or "").strip()


def _parse_segment_size(value: object) -> int:
    return _native.parse_size(str(value))


def _parse_bool(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in (*_TRUE, *_FALSE, ""):
        raise ValueError(f"{value!r} is neither true nor false")
    return text in _TRUE
