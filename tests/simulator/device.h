// Two simulated devices, behind acl.c, hixl.c and cuda.c. They prove logic, and say nothing of speed.
//
// Device addresses fault when they are touched, and queued copies land only when they are awaited.
// Contexts, kinds, alignment, batches and the order in which keys are closed are checked, and leaks
// are reported. HIXL works between real processes. It checks endpoints, the order of registering and
// connecting, and every block's range, and a batch that has timed out still lands unless its client
// is destroyed. Unlike hardware, the simulator forgets a fault at once, and its mappings outlive
// their exporter.
//
// Where a real runtime would corrupt memory in silence, this appends a line to the file named by
// SIM_VIOLATIONS. SIM_SETTINGS, and later sim_set, give words that change its behaviour:
//
//   deny:NAME   that function answers "not supported"
//   fail:NAME   it runs out of memory
//   fault       a stream fails, but only when it is awaited
//   stall       streams wait until this is lifted
//   capture     a graph is being captured
//   finalised   the runtime is gone
//   no_devices  there are none
//   expandable  new memory is virtual memory, as under PyTorch's expandable segments
//   shareable   CUDA's has exportable handles
//   sleepy      it is one chunk in a reservation of its own, as under a server's sleep mode
//   busy        CUDA's default stream has work that does not end
//   blackwell   the batch call is a violation
//   a3          the NPUs are of A3, and all hosts are one super pod. SIM_HOST numbers the host
//   shy         ACL cannot tell where host memory is
//   blind       nor where any memory is
//   straggle    as stall, but only for the first stream that is awaited
//   dmabuf, peermem  GPUDirect works in that way, with gpu_direct.c preloaded
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { DEVICE_COUNT = 2, HOST = -1, HUGE_PAGE = 2 << 20, KEY_LEN = 64, SUPER_POD = 5 };

typedef enum {
    OK,
    INVALID,
    UNINITIALISED,
    NO_CONTEXT,
    WRONG_CONTEXT,
    NO_DEVICE,
    UNSUPPORTED,
    NO_MEMORY,
    UNALIGNED,
    FAULT,
    TIMEOUT,
    ABORTED,
    CAPTURING,
    FINALISED,
    PINNED_ALREADY,
    NOT_PINNED,
    STATUS_COUNT
} Status;

typedef enum { OWN, IMPORTED, PINNED, DRIVERS_HOST } Kind;

typedef struct Range {
    uintptr_t start;
    size_t len;
    Kind kind;
    int device;  // Where the bytes are.
    int user;    // For an import, the device that it is for.
    char *bytes;
    struct Sharing *sharing;
    int file, open_count, registration_count;
    bool is_huge, is_expandable, is_exported;
    struct Range *next;
} Range;

typedef struct Stream Stream;

// What tests read through sim_counts.
enum {
    BATCHES,
    QUEUED_SINGLES,
    PAGEABLE,
    IMPORTS,
    PINNED_PEAK,
    WAITING,
    ENTRIES,  // Copies that the driver is given, in a batch or alone. A strided one counts once.
    STAGED_BYTES,  // Between a device and its host, other than for the application.
    HCCS_BYTES,
    ROCE_BYTES,
    CONNECTIONS,
    COUNT_COUNT
};
extern uint64_t sim_counts[COUNT_COUNT];

extern bool is_initialised;
extern __thread int current_device;
extern __thread bool is_relaxed, is_applications;

// Runs the rest of an entry point under the lock, if the call is possible at all.
#define ENTER(needs_context)                                                          \
    __attribute__((cleanup(unlock))) Status entered = enter(__func__, needs_context); \
    if (entered) return codes[entered]
#define TRY(call) \
    for (Status status = (call); status;) return codes[status]

Status enter(const char *function, bool needs_context);
void unlock(Status *);
bool is_set(const char *word);
Status violate(const char *format, ...);

bool is_owner(void);
int host_number(void);
int physical_id(int device);
Status bind_device(int device);
Range *find(uintptr_t start, size_t len);
int device_of(uintptr_t address);
Status allocate(size_t len, bool is_huge, uintptr_t *start);
Status release(uintptr_t start);
Status allocate_host(size_t len, void **start);
Status pin(void *start, size_t len);
Status unpin(void *start, Kind kind);

Status export_range(uintptr_t start, size_t len, bool admits_all, char key[KEY_LEN]);
void admit_to(Range *range, int id);
bool is_admitted(int file);
Status admit(const char *key, int id);
Status import_range(const char *key, bool has_peer_access, uintptr_t *start);
Range *find_key(const char *key);
size_t chunk_at(const Range *range, uintptr_t address, uintptr_t *start);
Status reserve(size_t len, uintptr_t *start);
int open_peers_chunk(int process, int descriptor, size_t number);
int open_chunk(uintptr_t start);
Status map_chunk(uintptr_t start, size_t len, int file);
Status close_shared(Range *range);
int bare_id(void);

Status create_stream(Stream **stream);
Status destroy_stream(Stream *stream);
Status copy_now(uintptr_t to, uintptr_t from, size_t len);
Status queue_copy(Stream *stream, uintptr_t to, uintptr_t from, size_t len);
Status await_stream(Stream *stream, int milliseconds);
Status abort_stream(Stream *stream);
bool is_in_flight(const Range *range);

// A front end declares its types itself. With VENDORS_HEADER, the same lines check that header.
#ifdef VENDORS_HEADER
#define CONSTANT(name, value) _Static_assert(name == value, #name)
#else
#define CONSTANT(name, value) enum { name = value }
#endif
#define FIELD(type, field, offset) _Static_assert(offsetof(type, field) == offset, #field)
