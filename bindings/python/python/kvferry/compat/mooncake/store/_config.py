"""How a put places and keeps its objects."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import kvferry
from kvferry import _native


class SoftPinAction(enum.IntEnum):
    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


class ObjectDataType(enum.IntEnum):
    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "replica_num": lambda count: operator.index(count) >= 0,
    "soft_pin_ttl_ms": lambda time: time is None or operator.index(time) >= 0,
    "soft_pin_action": lambda action: isinstance(action, SoftPinAction),
    "preferred_segments": lambda names: not isinstance(names, str | bytes | None),
    "group_ids": lambda names: not isinstance(names, str | bytes),
}


# With slots, the class itself has each attribute, which is how callers probe for them.
@dataclass(slots=True)
class ReplicateConfig:
    replica_num: int = 1
    preferred_segment: str = ""
    preferred_segments: Sequence[str] = field(default_factory=list)
    prefer_alloc_in_same_node: bool = False
    group_ids: Sequence[str] | None = None
    soft_pin_action: SoftPinAction = SoftPinAction.PRESERVE
    soft_pin_ttl_ms: int | None = None
    with_hard_pin: bool = False
    data_type: ObjectDataType = ObjectDataType.UNKNOWN
    nof_replica_num: int = 0
    dfs_replica_num: int = 0
    preferred_nof_segments: Sequence[str] = field(default_factory=list)

    @property
    def with_soft_pin(self) -> bool:
        """The spelling of Mooncake up to 0.3.12."""
        return self.soft_pin_action == SoftPinAction.ENABLE

    @with_soft_pin.setter
    def with_soft_pin(self, is_pinned: bool) -> None:
        self.soft_pin_action = SoftPinAction.ENABLE if is_pinned else SoftPinAction.PRESERVE

    def __setattr__(self, name: str, value: Any) -> None:
        if not _CHECKS.get(name, lambda _: True)(value):
            raise TypeError(f"{name} cannot be {value!r}")
        object.__setattr__(self, name, value)


def options_of(config: object, *, replaces: bool, may_prefer_node: bool) -> _native.PutOptions:
    if not isinstance(config, ReplicateConfig):
        raise TypeError(f"config must be a ReplicateConfig, and not {type(config).__name__}")
    action, ttl_ms = config.soft_pin_action, config.soft_pin_ttl_ms
    if ttl_ms is not None and action != SoftPinAction.ENABLE:
        raise kvferry.InvalidInputError("soft_pin_ttl_ms needs soft_pin_action = ENABLE")
    if config.prefer_alloc_in_same_node and not (may_prefer_node and config.replica_num == 1):
        raise kvferry.InvalidInputError(
            "prefer_alloc_in_same_node needs a multi-buffer put with one replica"
        )
    for name in ("nof_replica_num", "dfs_replica_num", "preferred_nof_segments"):
        if getattr(config, name):
            _warn_once(name)
    return _native.PutOptions(
        replica_count=config.replica_num,
        preferred_segments=[*filter(None, [config.preferred_segment]), *config.preferred_segments],
        prefers_same_host=bool(config.prefer_alloc_in_same_node),
        is_soft_pinned=None if action == SoftPinAction.PRESERVE else action == SoftPinAction.ENABLE,
        soft_pin_seconds=None if ttl_ms is None else ttl_ms / 1000,
        is_hard_pinned=bool(config.with_hard_pin),
        replaces=replaces,
    )


@functools.cache
def _warn_once(name: str) -> None:
    _native.log_warning(f"ReplicateConfig.{name} is not provided; objects are kept in memory only")
