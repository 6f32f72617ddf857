"""The module that SGLang used before `mooncake.engine`, on the same engine."""

from __future__ import annotations

import enum

import kvferry
from kvferry import _native
from mooncake import engine as _current
from mooncake.engine import _Text, _Word

_DEFAULT_PORT = 12001


class TransferOpcode(enum.IntEnum):
    """Which way a transfer goes."""

    READ = 0
    WRITE = 1


READ = TransferOpcode.READ
WRITE = TransferOpcode.WRITE
_Opcode = TransferOpcode


class _Engine(_current.TransferEngine):
    def _start(self, name: str, metadata: str, protocol: str, devices: str) -> _native.Engine:
        if protocol.strip().lower() not in ("tcp", "rdma"):
            raise kvferry.InvalidInputError(f'unknown protocol {protocol!r}; use "tcp" or "rdma"')
        return _native.Engine(
            name,
            metadata,
            protocol,
            devices=devices,
            preferred_port=_DEFAULT_PORT,
            awaits_default_stream=True,
        )


class TransferEngine:
    """Failures are return values, and their causes are logged. `buffer` is always local."""

    TransferOpcode = TransferOpcode

    def __init__(self) -> None:
        self._engine = _Engine()

    def initialize(
        self, local_hostname: _Text, metadata_server: _Text, protocol: _Text, device_name: _Text
    ) -> int:
        return self._engine.initialize(local_hostname, metadata_server, protocol, device_name)

    def initializeExt(
        self,
        local_hostname: _Text,
        metadata_server: _Text,
        protocol: _Text,
        device_name: _Text,
        metadata_type: _Text,
    ) -> int:
        return self._engine.initialize_ext(
            local_hostname, metadata_server, protocol, device_name, metadata_type
        )

    def transferSync(
        self, target_hostname: _Text, buffer: _Word, peer_buffer_address: _Word, length: _Word
    ) -> int:
        """Reads from the peer into `buffer`."""
        return self._engine.transfer_sync_read(target_hostname, buffer, peer_buffer_address, length)

    def transferSyncExt(
        self,
        target_hostname: _Text,
        buffer: _Word,
        peer_buffer_address: _Word,
        length: _Word,
        opcode: _Opcode,
    ) -> int:
        if not isinstance(opcode, _Opcode):
            raise TypeError("opcode must be TransferOpcode.READ or TransferOpcode.WRITE")
        return self._engine.transfer_sync(
            target_hostname, buffer, peer_buffer_address, length, _current.TransferOpcode(opcode)
        )

    def expRegisterMemory(self, buffer_addr: _Word, capacity: _Word) -> int:
        return self._engine.register_memory(buffer_addr, capacity)

    def expUnregisterMemory(self, buffer_addr: _Word) -> int:
        return self._engine.unregister_memory(buffer_addr)

    def allocateManagedBuffer(self, length: _Word) -> int:
        return self._engine.allocate_managed_buffer(length)

    def freeManagedBuffer(self, buffer_addr: _Word, length: _Word) -> int:
        return self._engine.free_managed_buffer(buffer_addr, length)

    def writeBytesToBuffer(self, addr: _Word, data: _Text | bytearray, length: _Word) -> int:
        return self._engine.write_bytes_to_buffer(addr, data, length)

    def readBytesFromBuffer(self, addr: _Word, length: _Word) -> bytes:
        return self._engine.read_bytes_from_buffer(addr, length)

    def getFirstBufferAddress(self, segment_name: _Text) -> int:
        return self._engine.get_first_buffer_address(segment_name)
