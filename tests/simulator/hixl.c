// The simulator as libcann_hixl.so, on top of libascendcl.so.
//
// A client connects to its server by TCP, and learns where the server's process keeps its bytes. It
// then copies by itself, so the server may be frozen. More words for the settings:
//
//   link_down   no client connects
//   hccs_down   none does over HCCS
//   slow_connect  a client waits to connect until this is lifted
//   link_fault  a batch fails after its first block
//   link_stall  a batch waits until this is lifted. If it times out first, it still lands then,
//               unless its client has been destroyed
//   link_lossy  a write succeeds, and moves nothing
//   no_host     host memory cannot be registered
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "device.h"

enum { HCCS, ROCE };
enum { ON_DEVICE, ON_HOST };
enum { REGION_COUNT_MAX = 4096, BLOCK_COUNT_MAX = 4096, PEER_COUNT_MAX = 16 };

typedef struct {
    int32_t protocol, address_type;
    uint8_t address[36];
    int32_t location_type;
    uint32_t physical_id, super_device_id, server_index, super_pod_id;
    uint8_t reserved[96];
} Endpoint;
typedef struct {
    const char *resources;
    uint8_t reserved[120];
} Config;
typedef struct {
    const Endpoint *endpoints;
    const char *ip;
    uint32_t port, endpoint_count;
    uint8_t reserved[104];
} ServerDescription;
typedef struct {
    const Endpoint *ours, *theirs;
    const char *ip;
    uint32_t port;
    uint8_t traffic_class, service_level, reserved[98];
} ClientDescription;
typedef struct {
    uintptr_t remote, local;
    uint64_t len;
} Block;
typedef struct {
    int32_t type;
    uintptr_t start;
    uint64_t len;
} Memory;

typedef struct {
    Memory memory;
    char *bytes;
    bool is_hixls;
} Region;

// All that a client learns of its server.
typedef struct {
    Endpoint endpoint;
    int host, process;
    const bool *is_alive;
    uint32_t count;
    Region regions[REGION_COUNT_MAX];
} Table;

typedef struct {
    Table ours, theirs;
    Endpoint wanted;
    struct sockaddr_in address;
    int device, socket, poller, peers[PEER_COUNT_MAX], peer_count;
    bool is_alive, is_server, is_connected, has_listed, has_failed, is_busy, has_thread;
    pthread_t thread;
    uintptr_t flag;
    Memory *list;
    const char **tags;
    // A batch that has timed out.
    Block *late;
    uint32_t late_count;
    bool is_late_write;
} Object;

extern pthread_mutex_t lock;
static int object_count;
static const uint32_t codes[STATUS_COUNT] = {
    [INVALID] = 103900,     [NO_CONTEXT] = 503900, [UNSUPPORTED] = 503900, [NO_MEMORY] = 203900,
    [TIMEOUT] = 103901,     [FAULT] = 503900,      [FINALISED] = 503900};

__attribute__((destructor)) static void report_leaks(void) {
    if (object_count && is_owner() && !is_set("finalised")) violate("leaked an object of HIXL's");
}

static bool is_zero(const uint8_t *bytes, size_t len) {
    return !bytes[0] && !memcmp(bytes, bytes + 1, len - 1);
}

static void pause_unlocked(void) {
    pthread_mutex_unlock(&lock);
    usleep(1000);
    pthread_mutex_lock(&lock);
}

// What HIXL's own engine would make for this thread's device.
static Endpoint endpoint_of(int protocol) {
    uint32_t id = physical_id(current_device);
    Endpoint made = {.protocol = protocol, .physical_id = id};
    if (protocol == HCCS) {
        made.address_type = 2, made.super_device_id = UINT32_MAX;
        memcpy(made.address, &id, sizeof id);
    } else {
        memcpy(made.address, (uint8_t[]){192, 0, 2, 16 * host_number() + id}, 4);
    }
    if (is_set("a3")) made.super_pod_id = SUPER_POD, made.super_device_id = 16 * host_number() + id;
    return made;
}

static Status create(const Endpoint *ours, const Config *config, const char *ip, uint32_t port,
                     Object **made) {
    if (!config || !is_zero(config->reserved, 120)) return violate("a configuration is malformed");
    Endpoint right = endpoint_of(ours->protocol);
    if (ours->protocol > ROCE || memcmp(ours, &right, sizeof right))
        return violate("an endpoint is not that of the thread's device");
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    if (!port || inet_pton(AF_INET, ip, &address.sin_addr) != 1) return INVALID;
    Object *it = *made = calloc(1, sizeof *it);
    it->ours.endpoint = *ours, it->ours.host = host_number(), it->ours.process = getpid();
    it->ours.is_alive = &it->is_alive, it->is_alive = true;
    it->address = address, it->device = current_device, it->socket = -1;
    object_count++;
    return OK;
}

static Status check(Object *it, bool is_server) {
    if (!it->is_alive || it->is_server != is_server) return violate("a handle of HIXL's is wrong");
    return it->device == current_device ? OK : violate("HIXL was called on another device");
}

static const Region *holder(const Table *table, uintptr_t start, uint64_t len) {
    for (const Region *it = table->regions; it < table->regions + table->count; it++)
        if (start - it->memory.start < it->memory.len &&
            len <= it->memory.len - (start - it->memory.start))
            return it;
    return NULL;
}

static Status add(Object *it, const Memory *memory, void **handle) {
    Table *table = &it->ours;
    Range *range = find(memory->start, memory->len);
    bool is_device = device_of(memory->start) != HOST;
    if (it->is_connected) return violate("memory was registered after a client had connected");
    if (memory->type != (is_device ? ON_DEVICE : ON_HOST))
        return violate("memory was registered as the wrong type");
    if (is_device && (!range || range->kind != OWN || range->device != it->device))
        return violate("memory was registered that the device does not have");
    if (table->endpoint.protocol == HCCS && (!is_device || memory->start % HUGE_PAGE))
        return violate("HCCS was given memory that is not a device's huge pages");
    if (is_device && range->is_expandable && is_set("sleepy"))
        return violate("memory was registered that may be mapped anew");
    for (const Region *old = table->regions; old < table->regions + table->count; old++)
        if (memory->start < old->memory.start + old->memory.len &&
            old->memory.start < memory->start + memory->len)
            return violate("registered memory overlaps");
    if (table->count == REGION_COUNT_MAX || (!is_device && is_set("no_host"))) return NO_MEMORY;
    char *bytes = is_device ? range->bytes + (memory->start - range->start) : (char *)memory->start;
    if (is_device) range->registration_count++;
    *(Region *)(*handle = &table->regions[table->count++]) = (Region){*memory, bytes};
    return OK;
}

// The object is never freed, so that a peer can see that it is gone.
static Status destroy(Object *it) {
    if (it->is_busy) return violate("an object was destroyed beside another call");
    it->is_alive = false;
    if (it->has_thread) {
        pthread_mutex_unlock(&lock);
        pthread_join(it->thread, NULL);
        pthread_mutex_lock(&lock);
    }
    for (Region *region = it->ours.regions; region < it->ours.regions + it->ours.count; region++)
        if (region->memory.type == ON_DEVICE)
            find(region->memory.start, 1)->registration_count--;
        else if (msync((void *)(region->memory.start & -4096ul), 1, MS_ASYNC))
            violate("memory was unmapped while HIXL had it");
    while (it->peer_count) close(it->peers[--it->peer_count]);
    if (it->socket >= 0) close(it->socket);
    if (it->poller) close(it->poller);
    object_count--;
    return it->flag ? release(it->flag) : OK;
}

uint32_t HixlCSServerCreate(const ServerDescription *it, const Config *config, Object **server) {
    ENTER(true);
    if (it->endpoint_count != 1 || !is_zero(it->reserved, 104))
        return codes[violate("a server's description is malformed")];
    TRY(create(it->endpoints, config, it->ip, it->port, server));
    (*server)->is_server = true;
    // A server has a word of its own, which its clients see listed.
    Region *flag;
    TRY(allocate(8, true, &(*server)->flag));
    find((*server)->flag, 1)->is_expandable = false;
    TRY(add(*server, &(Memory){ON_DEVICE, (*server)->flag, 8}, (void **)&flag));
    flag->is_hixls = true;
    return 0;
}

uint32_t HixlCSServerRegMem(Object *server, const char *tag, const Memory *memory, void **handle) {
    ENTER(true);
    return codes[check(server, true) ?: add(server, memory, handle)];
}

// It gives its table to anyone who asks.
static void *serve(void *argument) {
    Object *it = argument;
    struct epoll_event event;
    while (__atomic_load_n(&it->is_alive, __ATOMIC_RELAXED)) {
        if (epoll_wait(it->poller, &event, 1, 10) != 1) continue;
        int peer = event.data.fd;
        if (peer == it->socket && it->peer_count < PEER_COUNT_MAX) {
            if ((event.data.fd = accept4(it->socket, NULL, NULL, SOCK_CLOEXEC)) < 0) continue;
            it->peers[it->peer_count++] = event.data.fd;
            epoll_ctl(it->poller, EPOLL_CTL_ADD, event.data.fd, &event);
        } else if (peer != it->socket) {
            epoll_ctl(it->poller, EPOLL_CTL_DEL, peer, NULL);
            if (recv(peer, &(char){0}, 1, 0) != 1) continue;
            pthread_mutex_lock(&lock);
            it->is_connected = true;
            pthread_mutex_unlock(&lock);
            send(peer, &it->ours, sizeof it->ours, MSG_NOSIGNAL);
        }
    }
    return NULL;
}

uint32_t HixlCSServerListen(Object *it, uint32_t backlog) {
    ENTER(true);
    TRY(check(it, true));
    it->socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    setsockopt(it->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(it->socket, &it->address, sizeof it->address) || listen(it->socket, backlog))
        return codes[FAULT];
    it->poller = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN, .data.fd = it->socket};
    epoll_ctl(it->poller, EPOLL_CTL_ADD, it->socket, &event);
    it->has_thread = !pthread_create(&it->thread, NULL, serve, it);
    return 0;
}

uint32_t HixlCSServerDestroy(Object *server) {
    __attribute__((cleanup(unlock))) Status entered = enter("", true);
    return codes[entered ?: check(server, true) ?: destroy(server)];
}

uint32_t HixlCSClientCreate(const ClientDescription *it, const Config *config, Object **client) {
    ENTER(true);
    if (!is_zero(it->reserved, 98) || it->traffic_class != 132 || it->service_level != 4)
        return codes[violate("a client's description is malformed")];
    TRY(create(it->ours, config, it->ip, it->port, client));
    (*client)->wanted = *it->theirs;
    return 0;
}

uint32_t HixlCSClientRegMem(Object *client, const char *tag, const Memory *memory, void **handle) {
    ENTER(true);
    return codes[check(client, false) ?: add(client, memory, handle)];
}

uint32_t HixlCSClientConnect(Object *it, uint32_t milliseconds) {
    ENTER(true);
    TRY(check(it, false));
    const Endpoint *ours = &it->ours.endpoint;
    while (is_set("slow_connect")) pause_unlocked();
    if (is_set("link_down") || (ours->protocol == HCCS && is_set("hccs_down"))) return codes[TIMEOUT];
    struct timeval timeout = {milliseconds / 1000, milliseconds % 1000 * 1000};
    it->socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(it->socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(it->socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    it->is_busy = true;
    pthread_mutex_unlock(&lock);
    bool has_table = !connect(it->socket, &it->address, sizeof it->address) &&
                     send(it->socket, "?", 1, MSG_NOSIGNAL) == 1 &&
                     recv(it->socket, &it->theirs, sizeof(Table), MSG_WAITALL) == sizeof(Table);
    pthread_mutex_lock(&lock);
    it->is_busy = false;
    if (!has_table) return codes[TIMEOUT];
    bool is_same_host = it->theirs.host == it->ours.host;
    if (memcmp(&it->theirs.endpoint, &it->wanted, sizeof(Endpoint)) ||
        it->wanted.protocol != ours->protocol)
        return codes[violate("a client names an endpoint that its server lacks")];
    if ((is_same_host && it->wanted.physical_id == ours->physical_id) ||
        (ours->protocol == HCCS && !is_same_host && !is_set("a3")))
        return codes[violate("no link leads to the endpoint")];
    it->is_connected = true;
    sim_counts[CONNECTIONS]++;
    return 0;
}

uint32_t HixlCSClientGetRemoteMem(Object *it, Memory **list, const char ***tags, uint32_t *count,
                                  uint32_t milliseconds) {
    ENTER(true);
    TRY(check(it, false) ?: it->is_connected ? OK : violate("a client is not connected"));
    *count = it->theirs.count;
    *list = it->list = realloc(it->list, *count * sizeof **list);
    *tags = it->tags = realloc(it->tags, *count * sizeof **tags);
    for (uint32_t at = 0; at < *count; at++) {
        it->list[at] = it->theirs.regions[at].memory;
        it->tags[at] = it->theirs.regions[at].is_hixls ? "HIXL's own" : "";
    }
    it->has_listed = true;
    return 0;
}

// Last block first, since a batch has no order.
static Status move(Object *it, bool is_write, const Block *blocks, uint32_t count) {
    bool is_alive;
    struct iovec here = {&is_alive, 1}, there = {(void *)it->theirs.is_alive, 1};
    if (process_vm_readv(it->theirs.process, &here, 1, &there, 1, 0) != 1) return FAULT;
    if (!is_alive) return violate("a batch ran after its server was destroyed");
    for (const Block *block = blocks + count; block-- > blocks;) {
        const Region *ours = holder(&it->ours, block->local, block->len),
                     *theirs = holder(&it->theirs, block->remote, block->len);
        here = (struct iovec){ours->bytes + (block->local - ours->memory.start), block->len};
        there = (struct iovec){theirs->bytes + (block->remote - theirs->memory.start), block->len};
        if (is_write && is_set("link_lossy")) continue;
        if ((is_write ? process_vm_writev : process_vm_readv)(it->theirs.process, &here, 1, &there, 1,
                                                              0) != (ssize_t)block->len ||
            is_set("link_fault"))
            return FAULT;
        sim_counts[it->wanted.protocol == HCCS ? HCCS_BYTES : ROCE_BYTES] += block->len;
    }
    return OK;
}

static void *land_late(void *argument) {
    Object *it = argument;
    pthread_mutex_lock(&lock);
    while (it->is_alive && is_set("link_stall")) pause_unlocked();
    if (it->is_alive) move(it, it->is_late_write, it->late, it->late_count);
    pthread_mutex_unlock(&lock);
    free(it->late);
    return NULL;
}

static Status run(Object *it, bool is_write, uint32_t count, const Block *blocks,
                  uint32_t milliseconds) {
    if (!it->has_listed) return violate("a batch came before the server's memory was listed");
    if (it->has_failed) return violate("a client was used after it had failed");
    if (!count || count > BLOCK_COUNT_MAX) return violate("a batch is empty, or too long");
    for (const Block *block = blocks; block < blocks + count; block++) {
        const Region *theirs = holder(&it->theirs, block->remote, block->len);
        if (!block->len || !holder(&it->ours, block->local, block->len) || !theirs || theirs->is_hixls)
            return violate("a block is empty, or not registered at both ends");
    }
    uint32_t waited = 0;
    it->is_busy = true, sim_counts[WAITING]++;
    for (; is_set("link_stall") && waited < milliseconds; waited++) pause_unlocked();
    it->is_busy = false, sim_counts[WAITING]--;
    Status status = waited == milliseconds ? TIMEOUT : move(it, is_write, blocks, count);
    it->has_failed = status;
    if (status == TIMEOUT) {
        it->late = memcpy(malloc(count * sizeof *blocks), blocks, count * sizeof *blocks);
        it->late_count = count, it->is_late_write = is_write;
        it->has_thread = !pthread_create(&it->thread, NULL, land_late, it);
    }
    return status;
}

uint32_t HixlCSClientBatchPutSync(Object *it, uint32_t count, const Block *blocks, uint32_t time) {
    ENTER(true);
    return codes[check(it, false) ?: run(it, true, count, blocks, time)];
}

uint32_t HixlCSClientBatchGetSync(Object *it, uint32_t count, const Block *blocks, uint32_t time) {
    ENTER(true);
    return codes[check(it, false) ?: run(it, false, count, blocks, time)];
}

uint32_t HixlCSClientDestroy(Object *client) {
    __attribute__((cleanup(unlock))) Status entered = enter("", true);
    return codes[entered ?: check(client, false) ?: destroy(client)];
}
