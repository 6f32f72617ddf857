// The simulator as libascendcl.so.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"

#ifdef VENDORS_HEADER
#include <acl/acl.h>
#else
typedef int aclError;
typedef void *aclrtContext, *aclrtStream, *aclrtDrvMemHandle;
typedef unsigned aclrtMemHandleType, aclrtDevAttr;
typedef unsigned aclrtMemcpyKind, aclrtMemMallocPolicy, aclrtMemLocationType, aclmdlRICaptureMode;
typedef struct {
    uint32_t id;
    aclrtMemLocationType type;
} aclrtMemLocation;
typedef struct {
    aclrtMemLocation location;
    uint32_t pageSize, rsv[4];
} aclrtPtrAttributes;
typedef struct {
    aclrtMemLocation dstLoc, srcLoc;
    uint8_t rsv[16];
} aclrtMemcpyBatchAttr;
#endif

FIELD(aclrtPtrAttributes, location.type, 4);
FIELD(aclrtPtrAttributes, pageSize, 8);
FIELD(aclrtMemcpyBatchAttr, srcLoc, 8);
FIELD(aclrtMemcpyBatchAttr, rsv, 16);
_Static_assert(sizeof(aclrtPtrAttributes) == 28 && sizeof(aclrtMemcpyBatchAttr) == 32, "sizes");
CONSTANT(ACL_MEMCPY_HOST_TO_HOST, 0);
CONSTANT(ACL_MEMCPY_DEVICE_TO_DEVICE, 3);
CONSTANT(ACL_DEV_ATTR_SUPER_POD_DEVICE_ID, 403);
CONSTANT(ACL_DEV_ATTR_SUPER_POD_ID, 405);
CONSTANT(ACL_MEM_MALLOC_HUGE_ONLY, 1);
CONSTANT(ACL_MEM_MALLOC_NORMAL_ONLY, 2);
CONSTANT(ACL_MEM_LOCATION_TYPE_HOST, 0);
CONSTANT(ACL_MEM_LOCATION_TYPE_DEVICE, 1);
CONSTANT(ACL_MEM_LOCATION_TYPE_UNREGISTERED, 2);
CONSTANT(ACL_MODEL_RI_CAPTURE_MODE_RELAXED, 2);
CONSTANT(ACL_HOST_REG_PINNED, 0x10000000);

static const aclError codes[STATUS_COUNT] = {
    [INVALID] = 107000,       [UNINITIALISED] = 100001,  [NO_CONTEXT] = 107002,
    [WRONG_CONTEXT] = 107003, [NO_DEVICE] = 107001,      [UNSUPPORTED] = 207000,
    [NO_MEMORY] = 207001,     [UNALIGNED] = 107008,      [FAULT] = 507053,
    [TIMEOUT] = 507046,       [ABORTED] = 107023,        [CAPTURING] = 107030,
    [FINALISED] = 107002,     [PINNED_ALREADY] = 507910, [NOT_PINNED] = 507911};
static char contexts[DEVICE_COUNT];

aclError aclInit(const char *path) {
    ENTER(false);
    if (is_initialised) return 100002;
    if (!path) violate("ACL was initialised before the application could configure it");
    is_initialised = true;
    return 0;
}

aclError aclFinalize(void) { return codes[violate("ACL was finalised")]; }
aclError aclrtResetDevice(int32_t device) { return codes[violate("a device was reset")]; }

aclError aclrtSetDevice(int32_t device) {
    ENTER(false);
    return codes[device < 0 ? NO_DEVICE : bind_device(device)];
}

aclError aclrtGetDevice(int32_t *device) {
    ENTER(true);
    *device = current_device;
    return 0;
}

const char *aclrtGetSocName(void) {
    __attribute__((cleanup(unlock))) Status entered = enter(__func__, false);
    return entered ? NULL : is_set("a3") ? "Ascend910_9392" : "Ascend910B3";
}

aclError aclrtGetPhyDevIdByLogicDevId(int32_t device, int32_t *id) {
    ENTER(false);
    *id = physical_id(device);
    return 0;
}

aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t *value) {
    ENTER(false);
    bool is_pod = attribute == ACL_DEV_ATTR_SUPER_POD_ID;
    if (!is_set("a3") || !(is_pod || attribute == ACL_DEV_ATTR_SUPER_POD_DEVICE_ID))
        return codes[UNSUPPORTED];
    *value = is_pod ? SUPER_POD : 16 * host_number() + physical_id(device);
    return 0;
}

aclError aclrtGetCurrentContext(aclrtContext *context) {
    ENTER(true);
    *context = &contexts[current_device];
    return 0;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
    ENTER(false);
    size_t device = (char *)context - contexts;
    return codes[device < DEVICE_COUNT ? bind_device(device) : INVALID];
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode *mode) {
    ENTER(false);
    is_relaxed = *mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
    return 0;
}

aclError aclrtMalloc(void **start, size_t len, aclrtMemMallocPolicy policy) {
    ENTER(true);
    TRY(allocate(len, policy != ACL_MEM_MALLOC_NORMAL_ONLY, (uintptr_t *)start));
    // Tests ask for expandable memory by this call too, but never with this policy.
    find((uintptr_t)*start, 1)->is_expandable &= policy != ACL_MEM_MALLOC_HUGE_ONLY;
    return 0;
}

aclError aclrtFree(void *start) {
    ENTER(true);
    return codes[release((uintptr_t)start)];
}

aclError aclrtMallocHost(void **start, size_t len) {
    ENTER(true);
    return codes[allocate_host(len, start)];
}

aclError aclrtFreeHost(void *start) {
    ENTER(true);
    return codes[unpin(start, DRIVERS_HOST)];
}

aclError aclrtHostRegisterV2(void *start, uint64_t len, uint32_t flag) {
    ENTER(true);
    return codes[flag == ACL_HOST_REG_PINNED ? pin(start, len) : INVALID];
}

aclError aclrtHostUnregister(void *start) {
    // A runtime that could pin can unpin.
    __attribute__((cleanup(unlock))) Status entered = enter("", true);
    return codes[entered ?: unpin(start, PINNED)];
}

aclError aclrtPointerGetAttributes(const void *address, aclrtPtrAttributes *found) {
    ENTER(false);
    Range *range = find((uintptr_t)address, 1);
    memset(found, 0xFF, sizeof *found);
    if (!is_initialised || is_set("blind") || (!range && is_set("shy"))) return codes[INVALID];
    bool is_device = range && range->device != HOST;
    found->location.id = is_device ? range->device : 0;
    found->location.type = is_device ? ACL_MEM_LOCATION_TYPE_DEVICE
                           : range   ? ACL_MEM_LOCATION_TYPE_HOST
                                     : ACL_MEM_LOCATION_TYPE_UNREGISTERED;
    found->pageSize = range && range->is_huge ? HUGE_PAGE : 4096;
    return 0;
}

aclError aclrtMemGetAddressRange(void *address, void **start, size_t *len) {
    ENTER(true);
    Range *range = find((uintptr_t)address, 1);
    if (!range) return codes[INVALID];
    *len = chunk_at(range, (uintptr_t)address, (uintptr_t *)start);
    return 0;
}

// A kind's low bit says that the destination is a device's, and its high bit that the source is.
static Status check_copy(void *to, size_t room, const void *from, size_t len,
                         aclrtMemcpyKind kind) {
    unsigned real = (device_of((uintptr_t)to) != HOST) | (device_of((uintptr_t)from) != HOST) << 1;
    if (len > room || !len) return violate("a copy is empty, or exceeds destMax");
    return kind == real ? OK : violate("a copy of kind %u is really of kind %u", kind, real);
}

static Status queue_aligned(aclrtStream stream, void *to, const void *from, size_t len) {
    if (((uintptr_t)to | (uintptr_t)from) % 64) return violate("an asynchronous copy is unaligned");
    return queue_copy(stream, (uintptr_t)to, (uintptr_t)from, len);
}

aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t len, aclrtMemcpyKind kind) {
    ENTER(true);
    TRY(check_copy(to, room, from, len, kind));
    return codes[copy_now((uintptr_t)to, (uintptr_t)from, len)];
}

aclError aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t len, aclrtMemcpyKind kind,
                          aclrtStream stream) {
    ENTER(true);
    TRY(kind == ACL_MEMCPY_HOST_TO_HOST ? UNSUPPORTED : check_copy(to, room, from, len, kind));
    sim_counts[QUEUED_SINGLES]++;
    return codes[queue_aligned(stream, to, from, len)];
}

static bool lies_at(void *address, aclrtMemLocation location) {
    bool is_device = location.type == ACL_MEM_LOCATION_TYPE_DEVICE;
    return device_of((uintptr_t)address) == (is_device ? (int)location.id : HOST);
}

static Status batch(void **to, size_t *rooms, void **from, size_t *lens, size_t count,
                    aclrtMemcpyBatchAttr *ends, size_t *firsts, size_t ends_count, size_t *failed) {
    static const uint8_t zeros[16];
    *failed = SIZE_MAX;
    if (!count || count > 4096 || ends_count != 1 || *firsts || memcmp(ends->rsv, zeros, 16) ||
        ends->dstLoc.type + ends->srcLoc.type != ACL_MEM_LOCATION_TYPE_DEVICE)
        return violate("a batch is malformed");
    // It asks for the attributes of both ends.
    if (is_set("blind") ||
        (is_set("shy") && !(find((uintptr_t)*to, 1) && find((uintptr_t)*from, 1))))
        return INVALID;
    sim_counts[BATCHES]++;
    for (size_t step = 0; step < count; step++) {
        // In no particular order: the stride is a prime above any count.
        size_t at = *failed = (step * 4099 + count / 2) % count;
        if (lens[at] > rooms[at] || !lies_at(to[at], ends->dstLoc) ||
            !lies_at(from[at], ends->srcLoc))
            return violate("a batch's entry does not match its attributes");
        Status status = copy_now((uintptr_t)to[at], (uintptr_t)from[at], lens[at]);
        if (status) return status;
    }
    *failed = SIZE_MAX;
    return OK;
}

aclError aclrtMemcpyBatch(void **to, size_t *rooms, void **from, size_t *lens, size_t count,
                          aclrtMemcpyBatchAttr *ends, size_t *firsts, size_t ends_count,
                          size_t *failed) {
    ENTER(true);
    return codes[batch(to, rooms, from, lens, count, ends, firsts, ends_count, failed)];
}

aclError aclrtCreateStream(aclrtStream *stream) {
    ENTER(true);
    return codes[create_stream((Stream **)stream)];
}

aclError aclrtDestroyStream(aclrtStream stream) {
    ENTER(true);
    return codes[destroy_stream(stream)];
}

aclError aclrtStreamAbort(aclrtStream stream) {
    ENTER(true);
    return codes[abort_stream(stream)];
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t milliseconds) {
    ENTER(true);
    return codes[milliseconds > 0 || milliseconds == -1 ? await_stream(stream, milliseconds)
                                                        : INVALID];
}

aclError aclrtDeviceGetBareTgid(int32_t *id) {
    ENTER(true);
    *id = bare_id();
    return 0;
}

aclError aclrtIpcMemGetExportKey(void *start, size_t len, char *key, size_t key_len,
                                 uint64_t flags) {
    ENTER(true);
    if (key_len != KEY_LEN + 1) return codes[violate("a key's length must be 65")];
    Range *range = find((uintptr_t)start, 1);
    if ((uintptr_t)start % (range && range->is_huge ? HUGE_PAGE : 4096))
        return codes[violate("an export is not aligned to its pages")];
    key[KEY_LEN] = 0;
    return codes[export_range((uintptr_t)start, len, flags & 1, key)];
}

aclError aclrtIpcMemSetImportPid(const char *key, int32_t *ids, size_t count) {
    ENTER(true);
    for (size_t at = 0; at < count; at++) TRY(admit(key, ids[at]));
    return 0;
}

aclError aclrtIpcMemImportByKey(void **start, const char *key, uint64_t flags) {
    ENTER(true);
    if (strnlen(key, KEY_LEN + 1) > KEY_LEN || find_key(key))
        return codes[violate("a key has no end, or is imported twice")];
    return codes[import_range(key, flags & 1, (uintptr_t *)start)];
}

aclError aclrtIpcMemClose(const char *key) {
    // A runtime that could share can close.
    __attribute__((cleanup(unlock))) Status entered = enter("", true);
    return codes[entered ?: close_shared(find_key(key))];
}

// A chunk of virtual memory: this process's own at `start`, or an import that is open as `file`.
typedef struct Chunk {
    uintptr_t start;
    uint64_t shareable;
    int file, reference_count, mapping_count;
    struct Chunk *next;
} Chunk;

static Chunk *chunks;
static struct {
    uintptr_t start;
    Chunk *chunk;
} mappings[4096];

__attribute__((destructor)) static void report_chunks(void) {
    for (Chunk *it = chunks; it && is_owner() && !is_set("finalised"); it = it->next)
        if (it->reference_count || it->mapping_count) violate("leaked a handle of physical memory");
}

static Chunk *add_chunk(Chunk chunk) {
    chunk.next = chunks;
    return chunks = memcpy(malloc(sizeof chunk), &chunk, sizeof chunk);
}

static void close_if_unused(Chunk *it) {
    if (!it->start && !it->reference_count && !it->mapping_count) close(it->file), it->shareable = 0;
}

aclError aclrtMemRetainAllocationHandle(void *address, aclrtDrvMemHandle *handle) {
    ENTER(true);
    Range *range = find((uintptr_t)address, 1);
    uintptr_t start;
    if (!range || !range->is_expandable) return codes[INVALID];
    chunk_at(range, (uintptr_t)address, &start);
    if (start != (uintptr_t)address) return codes[INVALID];
    Chunk *it = chunks;
    while (it && it->start != start) it = it->next;
    *handle = it = it ?: add_chunk((Chunk){.start = start});
    it->reference_count++;
    return 0;
}

aclError aclrtFreePhysical(aclrtDrvMemHandle handle) {
    // A runtime that gave a handle takes it back.
    __attribute__((cleanup(unlock))) Status entered = enter("", true);
    Chunk *it = handle;
    if (entered || !it->reference_count) return codes[entered ?: violate("a handle was freed twice")];
    it->reference_count--;
    close_if_unused(it);
    return 0;
}

// A shareable handle has the process, the fd of the memory, and the chunk's number.
aclError aclrtMemExportToShareableHandle(aclrtDrvMemHandle handle, aclrtMemHandleType type,
                                         uint64_t flags, uint64_t *shareable) {
    ENTER(true);
    Chunk *it = handle;
    if (type || flags || !it->start) return codes[violate("an export of a chunk is malformed")];
    if (it->shareable) return codes[INVALID];
    Range *range = find(it->start, 1);
    uint64_t number = (it->start - range->start) / HUGE_PAGE;
    *shareable = it->shareable = (uint64_t)getpid() << 32 | range->file << 16 | number;
    return 0;
}

aclError aclrtMemSetPidToShareableHandle(uint64_t shareable, int32_t *ids, size_t count) {
    ENTER(true);
    Chunk *it = chunks;
    while (it && !(it->start && it->shareable == shareable)) it = it->next;
    if (!it || !find(it->start, 1)) return codes[violate("a shareable handle is not ours")];
    while (count--) admit_to(find(it->start, 1), ids[count]);
    return 0;
}

aclError aclrtMemImportFromShareableHandle(uint64_t shareable, int32_t device,
                                           aclrtDrvMemHandle *handle) {
    ENTER(true);
    for (Chunk *it = chunks; it; it = it->next)
        if (it->shareable == shareable) return codes[violate("this process has the chunk already")];
    int file = open_peers_chunk(shareable >> 32, shareable >> 16 & 0xFFFF, shareable & 0xFFFF);
    if (device != current_device || !is_admitted(file)) return close(file), codes[INVALID];
    *handle = add_chunk((Chunk){.shareable = shareable, .file = file, .reference_count = 1});
    sim_counts[IMPORTS]++;
    return 0;
}

aclError aclrtReserveMemAddress(void **start, size_t len, size_t alignment, void *wanted,
                                uint64_t flags) {
    ENTER(true);
    if (!len || alignment || wanted || flags) return codes[violate("a reservation is malformed")];
    return codes[reserve(len, (uintptr_t *)start)];
}

aclError aclrtMapMem(void *start, size_t len, size_t offset, aclrtDrvMemHandle handle,
                     uint64_t flags) {
    ENTER(true);
    Chunk *it = handle;
    if (offset || flags || !it->reference_count) return codes[violate("a mapping is malformed")];
    TRY(map_chunk((uintptr_t)start, len, it->file));
    find((uintptr_t)start, 1)->user = current_device;
    size_t at = 0;
    while (mappings[at].chunk) at++;
    mappings[at].start = (uintptr_t)start, mappings[at].chunk = it, it->mapping_count++;
    return 0;
}

aclError aclrtUnmapMem(void *start) {
    __attribute__((cleanup(unlock))) Status entered = enter("", true);
    for (size_t at = 0; !entered && at < sizeof mappings / sizeof *mappings; at++)
        if (mappings[at].chunk && mappings[at].start == (uintptr_t)start) {
            mappings[at].chunk->mapping_count--;
            close_if_unused(mappings[at].chunk);
            mappings[at].chunk = NULL;
            return 0;
        }
    return codes[entered ?: violate("no chunk is mapped there")];
}

aclError aclrtReleaseMemAddress(void *start) {
    __attribute__((cleanup(unlock))) Status entered = enter("", true);
    Range *range = find((uintptr_t)start, 1);
    for (size_t at = 0; !entered && at < sizeof mappings / sizeof *mappings; at++)
        if (mappings[at].chunk && find(mappings[at].start, 1) == range)
            return codes[violate("addresses were released with a chunk mapped")];
    return codes[entered ?: close_shared(range)];
}
