// The simulator's copies. A queued one reads and writes only when its stream is awaited.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"

typedef struct {
    char *to, *from;
    size_t len;
    const Range *ends[2];
} Copy;

struct Stream {
    int device;
    bool is_aborted;
    Copy *copies;
    size_t count;
    Stream *next;
};

extern pthread_mutex_t lock;
static Stream *streams;

__attribute__((destructor)) static void report_leaks(void) {
    if (streams && !is_set("finalised")) violate("leaked a stream");
}

static Status check(Stream *stream) {
    Stream *known = streams;
    while (known && known != stream) known = known->next;
    if (!known) return violate("a stream is null or destroyed");
    return stream->device == current_device ? OK : WRONG_CONTEXT;
}

Status create_stream(Stream **stream) {
    *stream = calloc(1, sizeof **stream);
    **stream = (Stream){.device = current_device, .next = streams};
    streams = *stream;
    return OK;
}

Status destroy_stream(Stream *stream) {
    Status status = check(stream);
    if (status) return status;
    if (stream->count) return violate("a stream was destroyed with copies pending");
    Stream **link = &streams;
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
    free(stream->copies);
    free(stream);
    return OK;
}

bool is_in_flight(const Range *range) {
    for (Stream *stream = streams; stream; stream = stream->next)
        for (size_t at = 0; at < stream->count; at++)
            if (stream->copies[at].ends[0] == range || stream->copies[at].ends[1] == range)
                return true;
    return false;
}

static Status resolve(uintptr_t to, uintptr_t from, size_t len, Copy *copy) {
    uintptr_t addresses[] = {to, from};
    char *bytes[2];
    for (int end = 0; end < 2; end++) {
        const Range *range = copy->ends[end] = find(addresses[end], 1);
        if (range && range != find(addresses[end], len)) return INVALID;
        if (range && range->device != HOST && range->user != current_device)
            return violate("a copy used the memory of another device");
        bytes[end] =
            range ? range->bytes + (addresses[end] - range->start) : (char *)addresses[end];
    }
    if (!is_applications && (device_of(to) == HOST) != (device_of(from) == HOST))
        sim_counts[STAGED_BYTES] += len;
    copy->to = bytes[0], copy->from = bytes[1], copy->len = len;
    return OK;
}

static Status check_host_side(const Copy *copy) {
    for (int end = 0; end < 2; end++) {
        const Range *range = copy->ends[end];
        if (range && range->kind == IMPORTED && range->device != current_device)
            return violate("a host-side copy used another device's import");
    }
    return OK;
}

Status copy_now(uintptr_t to, uintptr_t from, size_t len) {
    Copy copy;
    Status status = is_set("capture") && !is_relaxed ? CAPTURING : resolve(to, from, len, &copy);
    if (status) return status;
    if ((status = check_host_side(&copy))) return status;
    memmove(copy.to, copy.from, len);
    return OK;
}

Status queue_copy(Stream *stream, uintptr_t to, uintptr_t from, size_t len) {
    Copy copy;
    Status status = check(stream) ?: stream->is_aborted ? ABORTED : resolve(to, from, len, &copy);
    if (status) return status;
    if (device_of(to) == HOST || device_of(from) == HOST)
        if ((status = check_host_side(&copy))) return status;
    if (!copy.ends[0] || !copy.ends[1]) {
        sim_counts[PAGEABLE]++;
        return await_stream(stream, -1) ?: copy_now(to, from, len);
    }
    memset(copy.to, 0xEE, len);
    stream->copies = realloc(stream->copies, (stream->count + 1) * sizeof copy);
    stream->copies[stream->count++] = copy;
    return OK;
}

Status await_stream(Stream *stream, int milliseconds) {
    Status status = check(stream);
    if (status) return status;
    if (is_set("capture") && !is_relaxed) return CAPTURING;
    // Of two streams, the one that was awaited first can be made to finish last.
    static int straggler_count;
    bool straggles = stream->count && is_set("straggle") && !straggler_count++;
    int waited = 0;
    sim_counts[WAITING]++;
    for (; stream->count && is_set(straggles ? "straggle" : "stall") && waited != milliseconds;
         waited++) {
        pthread_mutex_unlock(&lock);
        usleep(1000);
        pthread_mutex_lock(&lock);
    }
    sim_counts[WAITING]--;
    if (waited == milliseconds) return TIMEOUT;
    status = stream->is_aborted ? ABORTED : is_set("fault") ? FAULT : OK;
    for (size_t at = 0; at < stream->count && !status; at++)
        memmove(stream->copies[at].to, stream->copies[at].from, stream->copies[at].len);
    stream->count = 0;
    return status;
}

Status abort_stream(Stream *stream) {
    Status status = check(stream);
    if (!status) stream->count = 0, stream->is_aborted = true;
    return status;
}
