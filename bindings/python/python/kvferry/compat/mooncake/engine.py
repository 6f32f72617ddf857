"""Mooncake's transfer engine API. `docs/mooncake.md` lists where it differs."""

from __future__ import annotations

import enum
import itertools
import json
import operator
from collections.abc import Sequence
from typing import SupportsIndex

import kvferry
from kvferry import _native
from kvferry._exit import close_with, precede_torch_npu

from ._codes import (
    DNS,
    FAILURE,
    HANDSHAKE_REFUSED,
    METADATA,
    NOT_REGISTERED,
    OVERLAP,
    SOCKET,
    on_error,
    report,
)
from ._missing import left_out, refusal_for

__getattr__ = refusal_for(__name__)

SUPPORT_CUDA = SUPPORT_EFA = SUPPORT_HIP = False
SUPPORT_MNNVL = SUPPORT_MUSA = SUPPORT_INTRA_NVLINK = False

_Text = str | bytes
_Word = SupportsIndex
_Words = Sequence[SupportsIndex]


class TransferOpcode(enum.Enum):
    """Which way a transfer goes."""

    Read = 0
    Write = 1

    def __index__(self) -> int:
        return int(self.value)


Read = TransferOpcode.Read
Write = TransferOpcode.Write
_Opcode = TransferOpcode
_READ, _WRITE = False, True


class TransferNotify:
    """A message for a peer's application."""

    def __init__(self, name: _Text = "", msg: _Text = "") -> None:
        self.name = _text(name)
        self.msg = _text(msg)


class InnerTransferEngine:
    """A handle by which other components share an engine."""

    def __init__(self, native: _native.Engine) -> None:
        self._native = native
        # Also runs at exit, before the interpreter frees memory that peers may be writing.
        close_with(self, on_error(None)(native.close))


class TransferEngine:
    """Failures are return values, and their causes are logged. `buffer` is always local."""

    TransferOpcode = TransferOpcode
    transfer_write_on_cuda = left_out("transfer_write_on_cuda")
    transfer_read_on_cuda = left_out("transfer_read_on_cuda")
    batch_transfer_write_on_cuda = left_out("batch_transfer_write_on_cuda")
    batch_transfer_read_on_cuda = left_out("batch_transfer_read_on_cuda")

    def __init__(self) -> None:
        self._inner: InnerTransferEngine | None = None
        self._batches: dict[int, _native.Transfer] = {}
        self._batch_ids = itertools.count(1)
        self._buffers: dict[tuple[int, int], _native.Buffer] = {}

    @property
    def _engine(self) -> _native.Engine:
        if self._inner is None:
            raise kvferry.ClosedError("the engine is not running; call initialize first")
        return self._inner._native

    @on_error(FAILURE)
    def initialize(
        self,
        local_hostname: _Text,
        metadata_server: _Text,
        protocol: _Text | None,
        device_name: _Text | None,
        /,
    ) -> int:
        """Starts the engine, in place of any earlier one."""
        names = _text(local_hostname), _text(metadata_server), _text(protocol or "")
        self._inner = None
        self._inner = InnerTransferEngine(self._start(*names, _text(device_name or "")))
        return 0

    def _start(self, name: str, metadata: str, protocol: str, devices: str) -> _native.Engine:
        return _native.Engine(
            name,
            metadata,
            protocol,
            devices=devices,
            ignore_named_port=True,
            awaits_default_stream=True,
        )

    def initialize_ext(
        self,
        local_hostname: _Text,
        metadata_server: _Text,
        protocol: _Text | None,
        device_name: _Text | None,
        metadata_type: _Text,
        /,
    ) -> int:
        """`metadata_type` is the scheme for a `metadata_server` that has none."""
        server = _text(metadata_server).strip()
        if "://" not in server and server.upper() != "P2PHANDSHAKE":
            server = f"{_text(metadata_type)}://{server}"
        return self.initialize(local_hostname, server, protocol, device_name)

    @on_error(FAILURE)
    def get_rpc_port(self) -> int:
        return self._engine.port

    def get_engine(self) -> InnerTransferEngine | None:
        return self._inner

    def get_engine_ptr(self) -> int:
        """Always 0: Mooncake's native extensions would take anything else for its C++ object."""
        return 0

    @on_error("")
    def get_local_topology(self, device_name: _Text | None = None) -> str:
        """For each kind of memory, the NICs to prefer and the others."""
        matrix = json.loads(_native.topology(_text(device_name or "")))
        return json.dumps(matrix or {"cpu:0": [[], []]}, indent="\t")

    def warmup_efa_segment(self, segment_name: _Text) -> int:
        return 0

    def register_memory(self, buffer_addr: _Word, capacity: _Word, location: _Text = "*") -> int:
        return self.batch_register_memory([buffer_addr], [capacity], location)

    @on_error(FAILURE, (kvferry.OverlapError, OVERLAP))
    def batch_register_memory(
        self, buffer_addresses: _Words, capacities: _Words, location: _Text = "*"
    ) -> int:
        precede_torch_npu()
        self._engine.register(buffer_addresses, capacities, _text(location))
        return 0

    def unregister_memory(self, addr: _Word, /) -> int:
        return self.batch_unregister_memory([addr])

    @on_error(FAILURE, (kvferry.NotRegisteredError, NOT_REGISTERED))
    def batch_unregister_memory(self, addrs: _Words, /) -> int:
        self._engine.unregister(addrs)
        return 0

    def transfer_sync_write(
        self,
        target_hostname: _Text,
        buffer: _Word,
        peer_buffer_address: _Word,
        length: _Word,
        transport_hint: _Text = "",
    ) -> int:
        return self._transfer(target_hostname, [buffer], [peer_buffer_address], [length], _WRITE)

    def transfer_sync_read(
        self,
        target_hostname: _Text,
        buffer: _Word,
        peer_buffer_address: _Word,
        length: _Word,
        transport_hint: _Text = "",
    ) -> int:
        return self._transfer(target_hostname, [buffer], [peer_buffer_address], [length], _READ)

    def transfer_sync(
        self,
        target_hostname: _Text,
        buffer: _Word,
        peer_buffer_address: _Word,
        length: _Word,
        opcode: _Opcode,
        notify: TransferNotify | None = None,
        transport_hint: _Text = "",
    ) -> int:
        return self._transfer(
            target_hostname, [buffer], [peer_buffer_address], [length], _is_write(opcode), notify
        )

    def batch_transfer_sync_write(
        self,
        target_hostname: _Text,
        buffers: _Words,
        peer_buffer_addresses: _Words,
        lengths: _Words,
        transport_hint: _Text = "",
    ) -> int:
        return self._transfer(target_hostname, buffers, peer_buffer_addresses, lengths, _WRITE)

    def batch_transfer_sync_read(
        self,
        target_hostname: _Text,
        buffers: _Words,
        peer_buffer_addresses: _Words,
        lengths: _Words,
        transport_hint: _Text = "",
    ) -> int:
        return self._transfer(target_hostname, buffers, peer_buffer_addresses, lengths, _READ)

    def batch_transfer_sync(
        self,
        target_hostname: _Text,
        buffers: _Words,
        peer_buffer_addresses: _Words,
        lengths: _Words,
        opcode: _Opcode,
        notify: TransferNotify | None = None,
        transport_hint: _Text = "",
    ) -> int:
        return self._transfer(
            target_hostname, buffers, peer_buffer_addresses, lengths, _is_write(opcode), notify
        )

    def transfer_submit_write(
        self,
        target_hostname: _Text,
        buffer: _Word,
        peer_buffer_address: _Word,
        length: _Word,
        transport_hint: _Text = "",
    ) -> int:
        return self._submit(target_hostname, [buffer], [peer_buffer_address], [length], _WRITE)

    def batch_transfer_async_write(
        self,
        target_hostname: _Text,
        buffers: _Words,
        peer_buffer_addresses: _Words,
        lengths: _Words,
        transport_hint: _Text = "",
    ) -> int:
        return self._submit(target_hostname, buffers, peer_buffer_addresses, lengths, _WRITE)

    def batch_transfer_async_read(
        self,
        target_hostname: _Text,
        buffers: _Words,
        peer_buffer_addresses: _Words,
        lengths: _Words,
        transport_hint: _Text = "",
    ) -> int:
        return self._submit(target_hostname, buffers, peer_buffer_addresses, lengths, _READ)

    def batch_transfer_async(
        self,
        target_hostname: _Text,
        buffers: _Words,
        peer_buffer_addresses: _Words,
        lengths: _Words,
        opcode: _Opcode,
        transport_hint: _Text = "",
    ) -> int:
        return self._submit(
            target_hostname, buffers, peer_buffer_addresses, lengths, _is_write(opcode)
        )

    # Every call reads an array of integers without a Python object for each of them.
    batch_transfer_sync_write_arrays = batch_transfer_sync_write
    batch_transfer_sync_read_arrays = batch_transfer_sync_read
    batch_transfer_async_write_arrays = batch_transfer_async_write
    batch_transfer_async_read_arrays = batch_transfer_async_read

    @on_error(FAILURE)
    def get_batch_transfer_status(self, batch_ids: _Words, /) -> int:
        """Waits for the batches and consumes their ids. After a failure none is left running."""
        unique_ids = dict.fromkeys(map(operator.index, batch_ids))
        transfers = [self._batches.pop(each) for each in unique_ids if each in self._batches]
        try:
            if len(transfers) < len(unique_ids):
                raise kvferry.InvalidInputError("a batch id is unknown, or was consumed already")
            for transfer in transfers:
                transfer.wait()
        except BaseException:
            for transfer in transfers:
                transfer.cancel()
            raise
        return 0

    def transfer_check_status(self, batch_id: _Word, /) -> int:
        """0 while the batch is pending. Then 1 or -1, either of which consumes its id."""
        transfer = self._batches.get(operator.index(batch_id))
        if transfer is not None and not transfer.done():
            return 0
        return self.get_batch_transfer_status([batch_id]) or 1

    @on_error(
        FAILURE,
        (kvferry.UnknownHostError, DNS),
        (kvferry.UnlistedError, METADATA),
        (kvferry.ServiceError, METADATA),
        (kvferry.DeniedError, HANDSHAKE_REFUSED),
        (kvferry.UnreachableError, SOCKET),
        (kvferry.TimedOutError, SOCKET),
    )
    def send_probe(self, peer_server_name: _Text) -> int:
        self._engine.probe(_text(peer_server_name))
        return 0

    def get_notifies(self) -> list[TransferNotify]:
        return self._take_notifies() or []

    @on_error(0)
    def get_first_buffer_address(self, segment_name: _Text, /) -> int:
        return self._engine.first_region(_text(segment_name)) or 0

    @on_error(0)
    def allocate_managed_buffer(self, length: _Word, /) -> int:
        buffer = self._engine.allocate(length)
        self._buffers[buffer.address, buffer.nbytes] = buffer
        return buffer.address

    @on_error(FAILURE)
    def free_managed_buffer(self, addr: _Word, length: _Word, /) -> int:
        address, nbytes = operator.index(addr), operator.index(length)
        if self._buffers.pop((address, nbytes), None) is None:
            message = f"no buffer of {nbytes} bytes is allocated at {address:#x}"
            raise kvferry.InvalidInputError(message)
        return 0

    @on_error(FAILURE)
    def write_bytes_to_buffer(self, addr: _Word, data: _Text | bytearray, length: _Word, /) -> int:
        _native.poke(addr, data.encode() if isinstance(data, str) else data, length)
        return 0

    @on_error(b"")
    def read_bytes_from_buffer(self, addr: _Word, length: _Word, /) -> bytes:
        return _native.peek(addr, length)

    def _transfer(
        self,
        target: _Text,
        local: _Words,
        remote: _Words,
        lengths: _Words,
        is_write: bool,
        notify: TransferNotify | None = None,
    ) -> int:
        if notify is not None and not isinstance(notify, TransferNotify):
            raise TypeError("notify must be a TransferNotify or None")
        peer = target if isinstance(target, str) else _text(target)
        # Without `on_error` and `_engine`, whose extra calls would slow a small transfer.
        try:
            engine = self._inner._native if self._inner else self._engine
            engine.transfer_lists(peer, is_write, local, remote, lengths)
            if notify is not None:
                engine.notify(peer, _text(notify.name), _text(notify.msg))
        except kvferry.Error as error:
            report(error)
            return FAILURE
        return 0

    @on_error(0)
    def _submit(
        self, target: _Text, local: _Words, remote: _Words, lengths: _Words, is_write: bool
    ) -> int:
        peer = _text(target)
        prepared = _native.Prepared(peer, is_write, _native.Blocks(local, remote, lengths))
        # Callers count on 0 for a peer that is not there.
        self._engine.connect(peer)
        batch_id = next(self._batch_ids)
        # The native transfer holds the managed buffers, so dropping this object cannot free them.
        self._batches[batch_id] = self._engine.spawn(prepared, self._buffers)
        return batch_id

    @on_error(None)
    def _take_notifies(self) -> list[TransferNotify]:
        return [TransferNotify(*fields) for fields in self._engine.notifications()]


def _text(text: _Text) -> str:
    if isinstance(text, str):
        return text
    if isinstance(text, bytes | bytearray):
        return text.decode(errors="replace")
    raise TypeError(f"expected str or bytes, not {type(text).__name__}")


def _is_write(opcode: TransferOpcode) -> bool:
    if not isinstance(opcode, TransferOpcode):
        raise TypeError("opcode must be TransferOpcode.Read or TransferOpcode.Write")
    return opcode is Write
