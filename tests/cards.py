"""A device as an application uses it, in a second process. It works on real libraries too."""

import ctypes
import sys
import types
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

import kvferry

COUNTS = [
    "batches",
    "queued_singles",
    "pageable",
    "imports",
    "pinned_peak",
    "waiting",
    "entries",
    "staged_bytes",
    "hccs_bytes",
    "roce_bytes",
    "connections",
]


class Card:
    def __init__(self, name, index):
        self.library, self.index, self.allocations = ctypes.CDLL(name), index, {}
        self.is_simulated = hasattr(self.library, "sim_set")

    def call(self, function, *arguments):
        code = getattr(self.library, function)(*arguments)
        assert code == 0, f"{function} gives {code}"

    def switch_to(self, index):
        if self.is_simulated:
            self.library.sim_claim_thread(False)
        self.bind(index)
        if self.is_simulated:
            self.library.sim_claim_thread(True)

    @contextmanager
    def on(self, index):
        self.switch_to(self.index if index is None else index)
        yield
        self.switch_to(self.index)

    def allocate(self, nbytes, index=None, **options):
        start = c_void_p()
        with self.on(index):
            self.allocate_at(byref(start), c_size_t(nbytes), **options)
        self.allocations[start.value] = index
        return start.value

    def free(self, start):
        self.call(self.FREE, c_void_p(start))
        del self.allocations[start]

    def close(self):
        for start in list(self.allocations):
            self.free(start)

    def set(self, settings):
        self.library.sim_set(settings.encode())

    def counts(self):
        values = (ctypes.c_uint64 * len(COUNTS)).in_dll(self.library, "sim_counts")
        return dict(zip(COUNTS, values, strict=True))

    def tensor(self, host, nbytes):
        """A copy on the device of the bytes at `host`. Returns it and a way to copy it back."""
        if self.is_simulated:
            tensor = Tensor(self, host, nbytes)
            return tensor, lambda to: self.copy(to, tensor.data_ptr(), nbytes, False)
        import torch

        def view(address):
            return torch.frombuffer(
                (ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8
            )

        tensor = view(host).to(f"{self.NAME}:{self.index}").clone()
        return tensor, lambda to: view(to).copy_(tensor)


class Npu(Card):
    NAME, FREE = "npu", "aclrtFree"

    def __init__(self, index):
        super().__init__("libascendcl.so", index)
        if self.is_simulated:
            self.call("aclInit", b"the application's configuration")
        else:
            import torch_npu

            torch_npu.npu.set_device(index)
        self.switch_to(index)

    def bind(self, index):
        self.call("aclrtSetDevice", index)

    def allocate_at(self, start, nbytes, is_huge=True):
        self.call("aclrtMalloc", start, nbytes, 0 if is_huge else 2)

    def copy(self, to, source, nbytes, is_to_device):
        nbytes, kind = c_size_t(nbytes), 1 if is_to_device else 2
        self.call("aclrtMemcpy", c_void_p(to), nbytes, c_void_p(source), nbytes, kind)


class Gpu(Card):
    NAME, FREE = "cuda", "cuMemFree_v2"

    def __init__(self, index):
        super().__init__("libcuda.so.1", index)
        self.call("cuInit", 0)
        self.contexts = {}
        self.switch_to(index)

    def bind(self, index):
        if index not in self.contexts:
            device, context = self.contexts[index] = ctypes.c_int(), c_void_p()
            self.call("cuDeviceGet", byref(device), index)
            self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxSetCurrent", self.contexts[index][1])

    def allocate_at(self, start, nbytes):
        self.call("cuMemAlloc_v2", start, nbytes)

    def copy(self, to, source, nbytes, is_to_device):
        self.call("cuMemcpy", c_void_p(to), c_void_p(source), c_size_t(nbytes))
        self.call("cuCtxSynchronize")

    def close(self):
        super().close()
        for device, _ in self.contexts.values():
            self.call("cuDevicePrimaryCtxRelease_v2", device)


class Tensor:
    """As much of a PyTorch tensor as kvferry uses. Its bytes arrive when its stream is awaited."""

    format = 2

    def __init__(self, card, host, nbytes):
        self.card, self.nbytes, self.start = card, nbytes, card.allocate(nbytes)
        self.device = types.SimpleNamespace(type=card.NAME, unfinished=[(self.start, host, nbytes)])

        def synchronize(device):
            while device.unfinished:
                card.copy(*device.unfinished.pop(), True)

        def current_stream(device):
            return types.SimpleNamespace(synchronize=lambda: synchronize(device))

        module = types.SimpleNamespace(current_stream=current_stream)
        sys.modules["torch"] = types.SimpleNamespace(**{card.NAME: module})
        sys.modules["torch_npu"] = types.SimpleNamespace(get_npu_format=lambda it: it.format)

    def data_ptr(self):
        return self.start

    def is_contiguous(self):
        return True

    def is_conj(self):
        return False

    is_neg = is_conj

    def untyped_storage(self):
        return self


def attempt(call):
    """Its result, or its error as text."""
    try:
        return call()
    except kvferry.Error as error:
        return f"{type(error).__name__}: {error}"
