// The simulator's settings, memory and sharing.
#define _GNU_SOURCE
#include "device.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

// An allocation's memory file starts with this. Each importer has a shared lock on the file.
struct Sharing {
    char key[KEY_LEN];
    size_t offset, len;
    int device, admitted_count, admitted[64];
    bool admits_all;
};
enum { HEAD_LEN = 64 << 10 };

uint64_t sim_counts[COUNT_COUNT];
bool is_initialised;
__thread int current_device = HOST;
__thread bool is_relaxed, is_applications;

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char settings[1024];
static Range *ranges;
static size_t pinned_len;
static pid_t owner;

void sim_set(const char *words) {
    pthread_mutex_lock(&lock);
    snprintf(settings, sizeof settings, " %s ", words ? words : "");
    pthread_mutex_unlock(&lock);
}

// From now on, nothing may change this thread's context.
void sim_claim_thread(bool is_claimed) { is_applications = is_claimed; }

__attribute__((constructor)) static void start(void) {
    owner = getpid();
    sim_set(getenv("SIM_SETTINGS"));
}

// False in a forked child.
bool is_owner(void) { return owner == getpid(); }

int host_number(void) { return atoi(getenv("SIM_HOST") ?: "0"); }

int physical_id(int device) { return 6 - 3 * device; }

__attribute__((destructor)) static void report_leaks(void) {
    static const char *const kinds[] = {"device memory", "an import", "pinned memory",
                                        "host memory"};
    if (!is_owner() || is_set("finalised")) return;
    for (Range *range = ranges; range; range = range->next)
        violate("leaked %s", kinds[range->kind]);
}

static bool has_word(const char *prefix, const char *word) {
    char padded[128];
    snprintf(padded, sizeof padded, " %s%s ", prefix, word);
    return strstr(settings, padded);
}

bool is_set(const char *word) { return has_word("", word); }

Status violate(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    FILE *log = fopen(getenv("SIM_VIOLATIONS") ?: "/dev/stderr", "a");
    vfprintf(log, format, arguments);
    fputc('\n', log);
    fclose(log);
    va_end(arguments);
    return INVALID;
}

Status enter(const char *function, bool needs_context) {
    pthread_mutex_lock(&lock);
    if (is_set("finalised")) return FINALISED;
    if (has_word("deny:", function)) return UNSUPPORTED;
    if (has_word("fail:", function)) return NO_MEMORY;
    return needs_context && current_device == HOST ? NO_CONTEXT : OK;
}

void unlock(Status *unused) { pthread_mutex_unlock(&lock); }

Status bind_device(int device) {
    if (!is_initialised) return UNINITIALISED;
    if (is_applications && device != current_device) violate("a caller's context was changed");
    if (device < HOST || device >= DEVICE_COUNT || is_set("no_devices")) return NO_DEVICE;
    current_device = device;
    return OK;
}

Range *find(uintptr_t start, size_t len) {
    Range *range = ranges;
    while (range &&
           (start - range->start >= range->len || len > range->len - (start - range->start)))
        range = range->next;
    return range;
}

int device_of(uintptr_t address) {
    Range *range = find(address, 1);
    return range ? range->device : HOST;
}

static Range *add(Range range) {
    range.next = ranges;
    return ranges = memcpy(malloc(sizeof range), &range, sizeof range);
}

static Status forget(Range *range) {
    if (is_in_flight(range)) return violate("memory was given up with a copy pending");
    Range **link = &ranges;
    while (*link != range) link = &(*link)->next;
    *link = range->next;
    if (range->sharing) {
        munmap(range->sharing, HEAD_LEN + range->sharing->offset + range->len);
        close(range->file);
    }
    free(range);
    return OK;
}

// The addresses fault when they are touched, and are never used again. Huge pages lie end to end.
static Range *map_device(int file, size_t offset, size_t len, Kind kind) {
    static uintptr_t next;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    next = next ?: (uintptr_t)mmap(0, 1ul << 36, PROT_NONE, flags, -1, 0) + HUGE_PAGE + 1;
    uintptr_t start = (next + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE + offset;
    next = start + len;
    char *head = mmap(0, HEAD_LEN + offset + len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return add((Range){.start = start,
                       .len = len,
                       .kind = kind,
                       .device = current_device,
                       .user = current_device,
                       .bytes = head + HEAD_LEN + offset,
                       .sharing = (struct Sharing *)head,
                       .file = file,
                       .is_huge = !offset,
                       .open_count = 1});
}

Status allocate(size_t len, bool is_huge, uintptr_t *start) {
    size_t offset = is_huge ? 0 : 64;
    int file = len ? memfd_create("device", MFD_CLOEXEC) : -1;
    if (file < 0 || ftruncate(file, HEAD_LEN + offset + len)) return INVALID;
    Range *range = map_device(file, offset, len, OWN);
    *range->sharing = (struct Sharing){.offset = offset, .len = len, .device = current_device};
    range->is_expandable = is_set("expandable");
    memset(range->bytes, 0xA5, len);
    *start = range->start;
    return OK;
}

static bool is_imported(const Range *range) {
    return flock(range->file, LOCK_EX | LOCK_NB) || flock(range->file, LOCK_UN);
}

Status release(uintptr_t start) {
    Range *range = find(start, 1);
    if (!range || range->kind != OWN || range->start != start) return INVALID;
    if (is_imported(range)) violate("memory was freed while another process maps it");
    if (range->registration_count) return violate("memory was freed while HIXL had it");
    if (range->is_exported) violate("memory was freed before its key was closed");
    return forget(range);
}

static Status add_host(void *start, size_t len, Kind kind) {
    add((Range){
        .start = (uintptr_t)start, .len = len, .kind = kind, .device = HOST, .bytes = start});
    if ((pinned_len += len) > sim_counts[PINNED_PEAK]) sim_counts[PINNED_PEAK] = pinned_len;
    return OK;
}

Status allocate_host(size_t len, void **start) {
    *start = mmap(0, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *start == MAP_FAILED ? NO_MEMORY
                                : add_host(memset(*start, 0xA5, len), len, DRIVERS_HOST);
}

Status pin(void *start, size_t len) {
    if ((uintptr_t)start % 4096) return UNALIGNED;
    return find((uintptr_t)start, 1) || find((uintptr_t)start + len - 1, 1)
               ? PINNED_ALREADY
               : add_host(start, len, PINNED);
}

Status unpin(void *start, Kind kind) {
    Range *range = find((uintptr_t)start, 1);
    if (!range || range->kind != kind || range->bytes != start) return NOT_PINNED;
    size_t len = range->len;
    if (msync(start, len, MS_ASYNC)) violate("memory was unmapped while it was pinned");
    pinned_len -= len;
    Status status = forget(range);
    if (kind == DRIVERS_HOST && !status) munmap(start, len);
    return status;
}

int bare_id(void) { return getpid() + 5000000; }

Status export_range(uintptr_t start, size_t len, bool admits_all, char key[KEY_LEN]) {
    Range *range = find(start, len);
    if (!range || range->kind != OWN || range->is_expandable || range->start != start)
        return INVALID;
    if (range->is_exported) return violate("memory was exported twice");
    // It fills the key, with no zero to end it.
    char text[KEY_LEN + 1];
    snprintf(text, sizeof text, "%020d:%020d:%022lx", getpid(), range->file, start);
    memcpy(range->sharing->key, memcpy(key, text, KEY_LEN), KEY_LEN);
    range->sharing->admits_all = admits_all;
    range->is_exported = !admits_all;
    return OK;
}

Range *find_key(const char *key) {
    Range *range = ranges;
    while (range && !(range->sharing && !strncmp(range->sharing->key, key, KEY_LEN)))
        range = range->next;
    return range;
}

void admit_to(Range *range, int id) {
    struct Sharing *it = range->sharing;
    if (it->admitted[(it->admitted_count + 63) % 64] != id)
        it->admitted[it->admitted_count++ % 64] = id;
}

// Whether this process may import the memory in `file`.
bool is_admitted(int file) {
    struct Sharing theirs = {0};
    bool is_found = pread(file, &theirs, sizeof theirs, 0) > 0 && theirs.admits_all;
    for (int at = 0; at < 64; at++) is_found |= theirs.admitted[at] == bare_id();
    return is_found;
}

Status admit(const char *key, int id) {
    Range *range = find_key(key);
    if (!range || !range->is_exported) return INVALID;
    admit_to(range, id);
    return OK;
}

Status import_range(const char *key, bool has_peer_access, uintptr_t *start) {
    char path[64], text[KEY_LEN + 1] = {0};
    int process, descriptor;
    if (sscanf(memcpy(text, key, KEY_LEN), "%d:%d:", &process, &descriptor) != 2) return INVALID;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", process, descriptor);
    int file = process == getpid() ? -1 : open(path, O_RDWR | O_CLOEXEC);
    struct Sharing theirs = {0};
    if (!is_admitted(file) || pread(file, &theirs, sizeof theirs, 0) <= 0 ||
        memcmp(theirs.key, key, KEY_LEN) ||
        (theirs.device != current_device && !has_peer_access)) {
        close(file);
        return INVALID;
    }
    flock(file, LOCK_SH);
    Range *range = map_device(file, theirs.offset, theirs.len, IMPORTED);
    range->device = theirs.device;
    *start = range->start;
    sim_counts[IMPORTS]++;
    return OK;
}

// The length and the start of the allocation, or of the chunk of virtual memory, at `address`.
size_t chunk_at(const Range *range, uintptr_t address, uintptr_t *start) {
    size_t len = range->is_expandable && !is_set("sleepy") ? HUGE_PAGE : range->len;
    size_t offset = (address - range->start) / len * len;
    *start = range->start + offset;
    return range->len - offset < len ? range->len - offset : len;
}

// An import whose chunks are yet to be mapped, and that no device may use yet.
Status reserve(size_t len, uintptr_t *start) {
    int file = memfd_create("reserved", MFD_CLOEXEC);
    if (ftruncate(file, HEAD_LEN + len)) return NO_MEMORY;
    Range *range = map_device(file, 0, len, IMPORTED);
    range->user = HOST;
    *start = range->start;
    return OK;
}

// The file's position says which chunk it stands for.
int open_peers_chunk(int process, int descriptor, size_t number) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", process, descriptor);
    int file = open(path, O_RDWR | O_CLOEXEC);
    lseek(file, HEAD_LEN + number * HUGE_PAGE, SEEK_SET);
    return file;
}

int open_chunk(uintptr_t start) {
    Range *range = find(start, 1);
    return open_peers_chunk(getpid(), range->file, (start - range->start) / HUGE_PAGE);
}

Status map_chunk(uintptr_t start, size_t len, int file) {
    Range *range = find(start, len);
    struct Sharing theirs;
    if (!range || len > HUGE_PAGE || pread(file, &theirs, sizeof theirs, 0) <= 0) return INVALID;
    range->device = theirs.device;
    // The mapping keeps the lock.
    flock(file, LOCK_SH);
    mmap(range->bytes + (start - range->start), len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
         file, lseek(file, 0, SEEK_CUR));
    return OK;
}

Status close_shared(Range *range) {
    if (!range) return violate("an unknown key was closed");
    if (range->kind == IMPORTED) return --range->open_count ? OK : forget(range);
    if (is_imported(range)) violate("an exporter closed before its importer");
    memset(range->sharing->key, 0, KEY_LEN);
    memset(range->sharing->admitted, 0, sizeof range->sharing->admitted);
    range->is_exported = false;
    return OK;
}

// For gpu_direct.c: where a NIC finds the bytes at `address`, or null if it cannot.
void *sim_for_nic(void *address, bool by_dma_buf) {
    __attribute__((cleanup(unlock))) Status entered = enter(__func__, false);
    Range *range = find((uintptr_t)address, 1);
    if (!range || range->kind == PINNED) return address;
    bool is_reached = range->kind == OWN && is_set(by_dma_buf ? "dmabuf" : "peermem");
    return is_reached ? range->bytes + ((uintptr_t)address - range->start) : NULL;
}

// For tests that watch a device's memory: where the bytes of the allocation at `start` are.
void *sim_bytes_at(void *start) {
    __attribute__((cleanup(unlock))) Status entered = enter(__func__, false);
    return find((uintptr_t)start, 1)->bytes;
}
