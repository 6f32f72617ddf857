"""A paged KV cache that is described once, and whose pages then move by number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from . import _native
from ._buffers import Strided, device_of, strided_of
from ._errors import InvalidInputError, NotRegisteredError
from ._native import CacheLayout
from ._region import Registration
from ._transfer import Notify, Path, PreparedTransfer, Transfer

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._engine import Engine

# Page numbers, as a list, a numpy array or a PyTorch tensor.
Pages = Any


class Selection(TypedDict, total=False):
    """The part of each page that moves. By default it is all of it."""

    layers: Iterable[int] | None
    remote_layers: Iterable[int] | None
    heads: range | slice | None
    remote_heads: range | slice | None


class Cache:
    """The tensors of a paged cache, from `Engine.register_cache`.

    Each transfer takes the `layout` of a peer's cache, our pages, and the peer's page for each of
    them. Without the page axis, and after `heads` is applied, two layers must have the same shape,
    order of axes and dtype. Their strides may differ.

    `layers` lists the layers to move, and `remote_layers` the peer's for each, if they differ.
    `heads` and `remote_heads` are ranges, for caches of different tensor parallelism. `timeout` and
    `notify` are as in `PreparedTransfer`. Leaving a `with` block unregisters the cache.
    """

    def __init__(
        self,
        engine: Engine,
        tensors: Iterable[object] | Mapping[Any, object],
        page_axis: int,
        head_axis: int | None,
    ) -> None:
        layers = list(tensors.values() if isinstance(tensors, Mapping) else tensors)
        native = engine._native
        self._engine = engine
        self._layers = [strided_of(layer, native) for layer in layers]
        self._devices = {device_of(layer) for layer in layers} - {None}
        fields = [
            (*it[:-1], _axis(page_axis, it), None if head_axis is None else _axis(head_axis, it))
            for it in self._layers
        ]
        self._registration = Registration(
            engine, self._layers, lambda: native.register_cache(fields), native.unregister_cache
        )

    @property
    def layout(self) -> CacheLayout:
        """What peers need in order to reach this cache. It can be pickled, or sent as `bytes`."""
        return self._registration.value

    def write(
        self,
        remote: CacheLayout,
        pages: Pages,
        remote_pages: Pages,
        *,
        timeout: float | None = None,
        notify: Notify | None = None,
        **selection: Unpack[Selection],
    ) -> Path | None:
        """Copies `pages` into `remote_pages`, and returns the path that they took."""
        prepared = self.prepare_write(remote, pages, remote_pages, **selection)
        return prepared.run(timeout=timeout, notify=notify)

    def read(
        self,
        remote: CacheLayout,
        pages: Pages,
        remote_pages: Pages,
        *,
        timeout: float | None = None,
        notify: Notify | None = None,
        **selection: Unpack[Selection],
    ) -> Path | None:
        """Fills `pages` from `remote_pages`, and returns the path that they took."""
        prepared = self.prepare_read(remote, pages, remote_pages, **selection)
        return prepared.run(timeout=timeout, notify=notify)

    def start_write(
        self,
        remote: CacheLayout,
        pages: Pages,
        remote_pages: Pages,
        *,
        timeout: float | None = None,
        notify: Notify | None = None,
        **selection: Unpack[Selection],
    ) -> Transfer:
        """Starts a `write` in the background."""
        prepared = self.prepare_write(remote, pages, remote_pages, **selection)
        return prepared.start(timeout=timeout, notify=notify)

    def start_read(
        self,
        remote: CacheLayout,
        pages: Pages,
        remote_pages: Pages,
        *,
        timeout: float | None = None,
        notify: Notify | None = None,
        **selection: Unpack[Selection],
    ) -> Transfer:
        """Starts a `read` in the background."""
        prepared = self.prepare_read(remote, pages, remote_pages, **selection)
        return prepared.start(timeout=timeout, notify=notify)

    def prepare_write(
        self, remote: CacheLayout, pages: Pages, remote_pages: Pages, **selection: Unpack[Selection]
    ) -> PreparedTransfer:
        """Describes and checks a `write` once, to be started many times."""
        return self._prepare(True, remote, (pages, remote_pages), **selection)

    def prepare_read(
        self, remote: CacheLayout, pages: Pages, remote_pages: Pages, **selection: Unpack[Selection]
    ) -> PreparedTransfer:
        """Describes and checks a `read` once, to be started many times."""
        return self._prepare(False, remote, (pages, remote_pages), **selection)

    def unregister(self) -> None:
        """After this returns, no peer reads or writes the cache. See `Region.unregister`.

        Tensors that lie in a buffer from `allocate` stay registered with that buffer.
        """
        self._registration.end()
        self._layers = []

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *_: object) -> None:
        self.unregister()

    def __repr__(self) -> str:
        return f"<kvferry.Cache of {self.layout.layer_count} layers>"

    def _prepare(
        self,
        is_write: bool,
        remote: CacheLayout,
        pages: tuple[Pages, Pages],
        *,
        layers: Iterable[int] | None = None,
        remote_layers: Iterable[int] | None = None,
        heads: range | slice | None = None,
        remote_heads: range | slice | None = None,
    ) -> PreparedTransfer:
        if not self._layers:
            raise NotRegisteredError("the cache was unregistered")
        ours, theirs = (it.tolist() if hasattr(it, "data_ptr") else it for it in pages)
        selection = _layers(layers), _layers(remote_layers), _bounds(heads), _bounds(remote_heads)
        native = _native.Prepared.of_pages(is_write, self.layout, remote, ours, theirs, selection)
        return PreparedTransfer(self._engine, native, self._layers, self._devices)


def _axis(axis: int, tensor: Strided) -> int:
    count = len(tensor.shape)
    if not -count <= axis < count:
        raise InvalidInputError(f"a tensor of shape {tensor.shape} has no axis {axis}")
    return axis % count


def _layers(layers: Iterable[int] | None) -> list[int] | None:
    listed = None if layers is None else list(layers)
    if listed and min(listed) < 0:
        raise InvalidInputError(f"layers count from 0, so there is no layer {min(listed)}")
    return listed


def _bounds(heads: range | slice | None) -> tuple[int, int] | None:
    if heads is None:
        return None
    if isinstance(heads, range | slice) and heads.step in (None, 1) and heads.stop is not None:
        start, stop = heads.start or 0, heads.stop
        if min(start, stop) >= 0:
            return start, stop
    raise InvalidInputError(f"heads must be a range such as range(2, 4), and not {heads!r}")
