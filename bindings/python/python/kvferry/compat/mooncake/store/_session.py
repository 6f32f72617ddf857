"""The arguments of `setup`, and the other calls that move no object."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from typing import Any, SupportsIndex, overload

import kvferry
from kvferry import _native
from kvferry._exit import precede_torch_npu

from .._codes import FAILURE, on_error
from ..engine import InnerTransferEngine, TransferEngine, _text
from ._codes import INVALID, code_of
from ._membership import Membership, patiently

_REQUIRED: Any = object()


class Session:
    """The part of the store's API that moves no object."""

    def __init__(self) -> None:
        self._membership: Membership | None = None
        self._hostname = ""
        self._local_buffer_len = 0

    @property
    def _joined(self) -> Membership:
        if self._membership is None:
            raise kvferry.ClosedError("the store is not set up, or is closed")
        return self._membership

    def _excess(self, nbytes: int) -> kvferry.Error:
        """kvferry has no local buffer, but its size still bounds a call with Python's buffers."""
        limit = f"local_buffer_size, {self._local_buffer_len}"
        return kvferry.InvalidInputError(f"with {nbytes} bytes more, the call exceeds {limit}")

    @overload
    def setup(self, *, config: Mapping[str, object]) -> int: ...

    @overload
    def setup(self, config: Mapping[str, object], /) -> int: ...

    @overload
    def setup(
        self,
        local_hostname: str,
        metadata_server: str,
        global_segment_size: SupportsIndex,
        local_buffer_size: SupportsIndex,
        protocol: str,
        rdma_devices: str,
        master_server_addr: str,
        engine: InnerTransferEngine | None = None,
        enable_ssd_offload: bool = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
        enable_client_http_server: bool = False,
        client_http_port: int = 9300,
    ) -> int: ...

    def setup(
        self,
        local_hostname: Any = _REQUIRED,
        metadata_server: Any = _REQUIRED,
        global_segment_size: Any = _REQUIRED,
        local_buffer_size: Any = _REQUIRED,
        protocol: Any = _REQUIRED,
        rdma_devices: Any = _REQUIRED,
        master_server_addr: Any = _REQUIRED,
        engine: Any = None,
        enable_ssd_offload: bool = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
        enable_client_http_server: bool = False,
        client_http_port: int = 9300,
        *,
        config: Any = _REQUIRED,
    ) -> int:
        """Joins a pool, in place of any earlier one. It also takes one dict of these names."""
        config = local_hostname if config is _REQUIRED else config
        if isinstance(config, Mapping) and metadata_server is _REQUIRED:
            return self._setup_from(config)
        texts = local_hostname, metadata_server, protocol, master_server_addr
        sizes = global_segment_size, local_buffer_size
        if any(each is _REQUIRED for each in (*texts, *sizes, rdma_devices)):
            raise TypeError("setup takes one dict, or at least seven arguments")
        name, metadata, protocol, master = (_text(each).strip() for each in texts)
        # vLLM-Ascend's scheduler names this for a client that only asks the master.
        protocol = "tcp" if protocol == "rpc_only" else protocol
        segment_len, local_buffer_len = map(operator.index, sizes)
        if min(segment_len, local_buffer_len) < 0:
            raise TypeError("a size cannot be negative")
        if not isinstance(engine, InnerTransferEngine | None):
            hint = "call its get_engine()" if isinstance(engine, TransferEngine) else "or be None"
            raise RuntimeError(f"engine must come from a TransferEngine; {hint}")

        try:
            _native.check_tenant(tenant := _text(tenant_id))
        except kvferry.Error as error:
            return code_of(error)
        if enable_ssd_offload and not segment_len:
            _native.log_warning("enable_ssd_offload has no effect, since global_segment_size is 0")
        if enable_client_http_server:
            _native.log_warning("enable_client_http_server is not provided, and has no effect")

        self.close()
        devices = _text(rdma_devices or "")
        try:
            folder = _text(ssd_offload_path or "").strip() or None
            disk = _native.Disk(folder, None, None) if enable_ssd_offload and segment_len else None
            self._membership = Membership(
                name, metadata, protocol, devices, master, segment_len, engine, disk, tenant
            )
        except kvferry.Error as error:
            is_too_short = not _native.is_possible_segment_len(min(segment_len, sys.maxsize))
            return INVALID if code_of(error) == INVALID and is_too_short else FAILURE
        self._hostname = self._membership.store.name
        self._local_buffer_len = local_buffer_len
        return 0

    def _setup_from(self, config: Mapping[str, object]) -> int:
        given = {name: value for name, value in config.items() if value not in (None, "")}
        known = {name for it in _native.Setting.all() for name in (it.name, it.keyword)}
        for name in given.keys() - known:
            _native.log_warning(f"the setting {name!r} is not provided, and has no effect")
        arguments: dict[str, Any] = {}
        for setting in _native.Setting.all():
            # LMCache passes on the names that the JSON files have.
            value = given.get(setting.keyword, given.get(setting.name, setting.default_in("setup")))
            if value is None:
                _native.log_error(f"the setting {setting.name} is missing")
                return INVALID
            try:
                arguments[setting.keyword] = value if setting.is_text else setting.parse(value)
            except ValueError as error:
                _native.log_error(f"the setting {error}")
                return INVALID
        return self.setup(**arguments)

    @on_error(FAILURE)
    def setup_dummy(
        self, mem_pool_size: SupportsIndex, local_buffer_size: SupportsIndex, server_address: str
    ) -> int:
        """Joins the pool of a `mooncake_client`, and lends it no memory."""
        master, metadata, protocol, tenant = patiently(
            _native.Waiting(), lambda: _native.ask_node(server_address)
        )
        host = _native.address_towards(master)
        code = self.setup(
            host, metadata, 0, local_buffer_size, protocol, "", master, tenant_id=tenant
        )
        self._hostname = ""
        return code

    def close(self) -> int:
        """Leaves the pool. The objects in this store's segment vanish, unless it has a disk."""
        membership, self._membership = self._membership, None
        if membership is not None:
            membership.close()
        return 0

    def get_hostname(self) -> str:
        """The name of this store's segment."""
        return self._hostname

    @on_error(2, (kvferry.ClosedError, 1))
    def health_check(self) -> int:
        """0 if the master answers, 1 before `setup` or after `close`, and otherwise 2."""
        self._joined.store.ping()
        return 0

    @on_error(INVALID)
    def register_buffer(self, buffer_ptr: SupportsIndex, size: SupportsIndex) -> int:
        precede_torch_npu()
        self._joined.engine._native.register([buffer_ptr], [size])
        self._joined.buffers[operator.index(buffer_ptr)] = operator.index(size)
        return 0

    @on_error(INVALID)
    def unregister_buffer(self, buffer_ptr: SupportsIndex) -> int:
        self._joined.engine._native.unregister([buffer_ptr])
        self._joined.buffers.pop(operator.index(buffer_ptr), None)
        return 0
