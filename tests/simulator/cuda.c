// The simulator as libcuda.so.1.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device.h"

#ifdef VENDORS_HEADER
#include <cuda.h>
#else
typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef void *CUcontext, *CUstream, *CUevent;
typedef unsigned CUdevice_attribute, CUpointer_attribute, CUmemRangeHandleType, CUstreamCaptureMode;
typedef struct {
    char reserved[64];
} CUipcMemHandle;
typedef struct {
    int srcAccessOrder, srcLocHint[2], dstLocHint[2], flags;
} CUmemcpyAttributes;
typedef unsigned CUmemAllocationHandleType;
typedef struct {
    struct {
        int type, id;
    } location;
    int flags;
} CUmemAccessDesc;
typedef struct {
    size_t srcXInBytes, srcY;
    int srcMemoryType;
    CUdeviceptr srcHost, srcDevice, srcArray;
    size_t srcPitch, dstXInBytes, dstY;
    int dstMemoryType;
    CUdeviceptr dstHost, dstDevice, dstArray;
    size_t dstPitch, WidthInBytes, Height;
} CUDA_MEMCPY2D;
#endif

FIELD(CUmemcpyAttributes, flags, 20);
_Static_assert(sizeof(CUmemcpyAttributes) == 24 && sizeof(CUipcMemHandle) == 64, "sizes");
CONSTANT(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2);
CONSTANT(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9);
CONSTANT(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10);
CONSTANT(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124);
FIELD(CUDA_MEMCPY2D, dstDevice, 88);
FIELD(CUDA_MEMCPY2D, Height, 120);
FIELD(CUmemAccessDesc, flags, 8);
CONSTANT(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11);
CONSTANT(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12);
CONSTANT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75);
CONSTANT(CUDA_ERROR_NOT_READY, 600);
CONSTANT(CU_MEMORYTYPE_UNIFIED, 4);
CONSTANT(CU_STREAM_CAPTURE_MODE_RELAXED, 2);
CONSTANT(CU_STREAM_NON_BLOCKING, 1);
CONSTANT(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, 1);

static const CUresult codes[STATUS_COUNT] = {
    [INVALID] = 1,     [UNINITIALISED] = 3, [NO_CONTEXT] = 201, [WRONG_CONTEXT] = 201,
    [NO_DEVICE] = 100, [UNSUPPORTED] = 801, [NO_MEMORY] = 2,    [UNALIGNED] = 1,
    [FAULT] = 700,     [CAPTURING] = 900,   [FINALISED] = 4,    [PINNED_ALREADY] = 712,
    [NOT_PINNED] = 713};
// A device's handle is not its ordinal. A context's is the address of its count of references.
enum { FIRST_HANDLE = 40 };
static int contexts[DEVICE_COUNT], handle_count;
// The one copy that the application has queued on the default stream.
static struct {
    CUdeviceptr to, from;
    size_t len;
} by_default;

__attribute__((destructor)) static void report_leaks(void) {
    if ((contexts[0] || contexts[1]) && !is_set("finalised")) violate("leaked a context");
    if (handle_count) violate("leaked an event, or a handle of virtual memory");
}

CUresult cuInit(unsigned flags) {
    ENTER(false);
    is_initialised = !is_set("no_devices");
    return codes[is_initialised ? OK : NO_DEVICE];
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(false);
    *device = FIRST_HANDLE + ordinal;
    return codes[!is_initialised                    ? UNINITIALISED
                 : (unsigned)ordinal < DEVICE_COUNT ? OK
                                                    : NO_DEVICE];
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
    ENTER(false);
    *value = name == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED && is_set("dmabuf");
    if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 9 + is_set("blackwell");
    return 0;
}

CUresult cuDeviceGetPCIBusId(char *text, int len, CUdevice device) {
    snprintf(text, len, "0000:%02X:00.0", device);
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(false);
    if ((unsigned)device - FIRST_HANDLE >= DEVICE_COUNT) return codes[NO_DEVICE];
    contexts[device - FIRST_HANDLE]++;
    *context = (CUcontext)&contexts[device - FIRST_HANDLE];
    return 0;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER(false);
    return --contexts[device - FIRST_HANDLE] < 0 ? codes[violate("a context was released twice")]
                                                 : 0;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(false);
    return codes[bind_device(context ? (int *)context - contexts : HOST)];
}

CUresult cuCtxSynchronize(void) { return 0; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    is_relaxed = *mode == CU_STREAM_CAPTURE_MODE_RELAXED;
    return 0;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values,
                                CUdeviceptr address) {
    ENTER(false);
    if (!is_initialised) return codes[UNINITIALISED];
    Range *range = find(address, 1);
    bool is_device = range && range->device != HOST;
    for (unsigned at = 0; at < count; at++) {
        if (names[at] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[at] = !!range + is_device;
        if (names[at] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)values[at] = is_device ? range->device : -2;
        if (names[at] == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
            *(bool *)values[at] = is_device && !range->is_expandable;
        if (range && names[at] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)values[at] = range->start;
        if (range && names[at] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)values[at] =
                range->len + (range->is_expandable && !is_set("sleepy") ? HUGE_PAGE : 0);
    }
    return 0;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address) {
    ENTER(true);
    return codes[device_of(address) == HOST ? INVALID : OK];
}

CUresult cuMemAlloc_v2(CUdeviceptr *start, size_t len) {
    ENTER(true);
    return codes[allocate(len, true, (uintptr_t *)start)];
}

CUresult cuMemFree_v2(CUdeviceptr start) {
    ENTER(true);
    return codes[release(start)];
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *len, CUdeviceptr address) {
    ENTER(true);
    Range *range = find(address, 1);
    if (!range) return codes[INVALID];
    *len = chunk_at(range, address, (uintptr_t *)start);
    return 0;
}

CUresult cuMemHostAlloc(void **start, size_t len, unsigned flags) {
    ENTER(true);
    return codes[allocate_host(len, start)];
}

CUresult cuMemFreeHost(void *start) {
    ENTER(true);
    return codes[unpin(start, DRIVERS_HOST)];
}

CUresult cuMemHostRegister_v2(void *start, size_t len, unsigned flags) {
    ENTER(true);
    return codes[pin(start, len)];
}

CUresult cuMemHostUnregister(void *start) {
    ENTER(true);
    return codes[unpin(start, PINNED)];
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER(true);
    if (flags != CU_STREAM_NON_BLOCKING) violate("a stream would wait for the application's");
    return codes[create_stream((Stream **)stream)];
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    ENTER(true);
    return codes[destroy_stream((Stream *)stream)];
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(true);
    if (stream) return codes[await_stream((Stream *)stream, -1)];
    if (by_default.len) TRY(copy_now(by_default.to, by_default.from, by_default.len));
    return by_default.len = 0;
}

// Every event stands for the default stream.
CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER(true);
    *event = (CUevent)&by_default;
    handle_count++;
    return 0;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(true);
    return stream ? codes[UNSUPPORTED] : 0;
}

CUresult cuEventQuery(CUevent event) {
    ENTER(true);
    if (is_set("busy")) return CUDA_ERROR_NOT_READY;
    if (by_default.len) TRY(copy_now(by_default.to, by_default.from, by_default.len));
    return by_default.len = 0;
}

CUresult cuEventDestroy_v2(CUevent event) {
    ENTER(true);
    handle_count--;
    return 0;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t len) {
    ENTER(true);
    return codes[copy_now(to, from, len)];
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream) {
    ENTER(true);
    if (!stream) {
        by_default.to = to, by_default.from = from, by_default.len = len;
        return 0;
    }
    sim_counts[QUEUED_SINGLES]++;
    sim_counts[ENTRIES]++;
    return codes[queue_copy((Stream *)stream, to, from, len)];
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *lens, size_t count,
                            CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count,
                            size_t *failed, CUstream stream) {
    ENTER(true);
    if (attribute_count != 1 || *firsts ||
        attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
        return codes[violate("a batch is malformed")];
    if (is_set("blackwell")) return codes[violate("the batch call has crashed")];
    sim_counts[BATCHES]++;
    sim_counts[ENTRIES] += count;
    for (size_t at = count; at--;) TRY(queue_copy((Stream *)stream, to[at], from[at], lens[at]));
    return 0;
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *copy, CUstream stream) {
    ENTER(true);
    size_t width = copy->WidthInBytes, last = copy->Height - 1;
    if (copy->srcMemoryType != CU_MEMORYTYPE_UNIFIED || copy->dstMemoryType != CU_MEMORYTYPE_UNIFIED ||
        copy->srcPitch < width || copy->dstPitch < width)
        return codes[violate("a strided copy is malformed")];
    if (!find(copy->srcDevice, last * copy->srcPitch + width) ||
        !find(copy->dstDevice, last * copy->dstPitch + width))
        return codes[INVALID];
    sim_counts[ENTRIES]++;
    for (size_t row = 0; row <= last; row++)
        TRY(queue_copy((Stream *)stream, copy->dstDevice + row * copy->dstPitch,
                       copy->srcDevice + row * copy->srcPitch, width));
    return 0;
}

// A handle of virtual memory is an open file.
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *start) {
    ENTER(true);
    Range *range = find((uintptr_t)start, 1);
    if (!range || !range->is_expandable) return codes[INVALID];
    *handle = open_chunk((uintptr_t)start);
    handle_count++;
    return 0;
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType kind, unsigned long long flags) {
    ENTER(true);
    if (!is_set("shareable") || kind != 1 || flags) return codes[INVALID];
    *(int *)file = dup(handle);
    return 0;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file,
                                        CUmemAllocationHandleType kind) {
    ENTER(true);
    *handle = dup((uintptr_t)file);
    handle_count++;
    return 0;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER(true);
    handle_count--;
    return close(handle) ? codes[violate("an unknown handle was released")] : 0;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t len, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) {
    ENTER(true);
    return codes[reserve(len, (uintptr_t *)start)];
}

CUresult cuMemMap(CUdeviceptr start, size_t len, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER(true);
    TRY(offset ? UNSUPPORTED : map_chunk(start, len, handle));
    find(start, 1)->open_count++;
    return 0;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t len, const CUmemAccessDesc *access, size_t count) {
    ENTER(true);
    Range *range = find(start, len);
    if (!range || count != 1 || access->location.type != 1 || access->flags != 3)
        return codes[violate("access is malformed")];
    range->user = access->location.id;
    sim_counts[IMPORTS]++;
    return 0;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t len) {
    ENTER(true);
    find(start, len)->open_count -= (len + HUGE_PAGE - 1) / HUGE_PAGE;
    return 0;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t len) {
    ENTER(true);
    return codes[close_shared(find(start, len))];
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr start) {
    ENTER(true);
    return codes[export_range(start, 1, true, handle->reserved)];
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *start, CUipcMemHandle handle, unsigned flags) {
    ENTER(true);
    Range *known = find_key(handle.reserved);
    if (!known || known->kind != IMPORTED || known->user != current_device)
        return codes[import_range(handle.reserved, flags & 1, (uintptr_t *)start)];
    known->open_count++;
    *start = known->start;
    return 0;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
    ENTER(true);
    return codes[close_shared(find(start, 1))];
}

// The file holds only the address, for gpu_direct.c.
CUresult cuMemGetHandleForAddressRange(void *file, CUdeviceptr start, size_t len,
                                       CUmemRangeHandleType kind, unsigned long long flags) {
    ENTER(true);
    if (!is_set("dmabuf") || (start | len) % getpagesize() || kind != 1 || flags || !find(start, 1))
        return codes[violate("a dma-buf is not supported, or not of whole pages")];
    *(int *)file = memfd_create("dmabuf", MFD_CLOEXEC);
    return write(*(int *)file, &start, sizeof start) < 0;
}
