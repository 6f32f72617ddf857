// A libibverbs whose NICs complete every request at once and move nothing, so that what is left is
// the caller's own cost. It counts what it is given, and aborts on what a real NIC would refuse.
//
// INSTANT_NICS is the number of NICs, INSTANT_DEPTH the longest send queue, INSTANT_REGION the
// longest registration, INSTANT_PAIRS the most queue pairs at once, and INSTANT_VENDOR the vendor.
// INSTANT_PKEY is the only partition index that is taken.
//
// With INSTANT_GBITS, requests take the time that a model of a link gives them:
//
//   - A NIC has INSTANT_PORTS ports of that many Gb/s each, which new queue pairs get in turn.
//   - A port carries one request's payload at a time, the earliest first. Headers take no time.
//   - A round trip takes INSTANT_TRIP nanoseconds.
//   - A queue pair has at most 16 reads under way.
//   - A fenced request, and so every later one, waits until all earlier ones have completed.
//
// Requests of exactly 8 bytes are then carried out, so that a store's fencing tokens work. They
// go to the process whose pid is in INSTANT_PEER, or else to this one.

#define _GNU_SOURCE
#include <assert.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { NIC_COUNT_MAX = 32, PORT_COUNT_MAX = 4, READ_COUNT_MAX = 16 };

// For benchmarks and tests to read.
struct {
    _Atomic uint64_t doorbells, requests, signals, bytes;
} instant_counts[NIC_COUNT_MAX];
_Atomic uint64_t instant_port_bytes[PORT_COUNT_MAX], instant_fence_count, instant_relaxed_count;

// Times are nanoseconds.
struct request {
    uint64_t id, len;
    double posted_at, done_at;
    bool is_read, is_fenced, is_signaled;
};

struct qp {
    struct ibv_qp base;
    struct ibv_qp_cap cap;
    // As on a real NIC, a request keeps its slot until its own or a later completion is polled.
    uint32_t used_slot_count, unsignalled_count;
    // The rest is the model's. Its requests are a ring, in which these counts follow each other.
    uint64_t done_count, started_count, posted_count, read_count;
    double issued_at, last_done_at, reads_done_at[READ_COUNT_MAX];
    uint32_t port;
    struct request *requests;
    struct qp *next;
};

struct completion {
    uint64_t id;
    struct qp *qp;
    uint32_t slot_count;
};

struct cq {
    struct ibv_cq base;
    uint64_t head, tail;
    int is_armed;
    struct completion ring[];
};

// The mutex guards all the NIC's queue pairs and completion queues.
static struct nic {
    pthread_mutex_t mutex;
    struct qp *pairs;
    uint32_t initialized_count;
    double ports_free_at[PORT_COUNT_MAX];
} nics[NIC_COUNT_MAX];

static double bytes_per_nanosecond, round_trip;
static struct ibv_device devices[NIC_COUNT_MAX];
static _Atomic uint32_t last_number, pair_count;

static uint64_t setting(const char *name, uint64_t usual) {
    return getenv(name) ? strtoull(getenv(name), NULL, 10) : usual;
}

static uint32_t nic_of(struct ibv_context *context) { return context->device - devices; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static double later(double a, double b) { return a > b ? a : b; }

static struct request *request_of(struct qp *qp, uint64_t count) {
    return &qp->requests[count % qp->cap.max_send_wr];
}

static void complete(struct qp *qp, uint64_t id, bool is_signaled) {
    struct cq *cq = (struct cq *)qp->base.send_cq;
    qp->unsignalled_count++;
    if (!is_signaled) return;
    assert(cq->tail - cq->head < cq->base.cqe);
    cq->ring[cq->tail++ % cq->base.cqe] = (struct completion){id, qp, qp->unsignalled_count};
    qp->unsignalled_count = 0;
}

// When the first request that has not started can leave the queue pair.
static double issue_time(struct qp *qp) {
    struct request *next = request_of(qp, qp->started_count);
    double time = later(next->posted_at, qp->issued_at);
    if (next->is_read) time = later(time, qp->reads_done_at[qp->read_count % READ_COUNT_MAX]);
    return next->is_fenced ? later(time, qp->last_done_at) : time;
}

// When its payload is ready for the port. That of a read is at the peer.
static double ready_time(struct qp *qp) {
    return issue_time(qp) + request_of(qp, qp->started_count)->is_read * round_trip / 2;
}

static void start(struct nic *nic, struct qp *qp) {
    struct request *next = request_of(qp, qp->started_count);
    double *free_at = &nic->ports_free_at[qp->port], ready_at = ready_time(qp);
    *free_at = later(*free_at, ready_at) + next->len / bytes_per_nanosecond;
    qp->issued_at = next->is_read ? issue_time(qp) : *free_at;
    next->done_at = later(qp->last_done_at, *free_at + (next->is_read ? round_trip / 2 : round_trip));
    qp->last_done_at = next->done_at;
    if (next->is_read) qp->reads_done_at[qp->read_count++ % READ_COUNT_MAX] = next->done_at;
    qp->started_count++;
}

// Brings the model up to the present.
static void advance(struct nic *nic) {
    for (double time = now();;) {
        struct qp *first = NULL;
        for (struct qp *qp = nic->pairs; qp; qp = qp->next) {
            for (struct request *it; qp->done_count < qp->started_count &&
                                     (it = request_of(qp, qp->done_count))->done_at <= time;
                 qp->done_count++)
                complete(qp, it->id, it->is_signaled);
            if (qp->started_count < qp->posted_count && (!first || ready_time(qp) < ready_time(first)))
                first = qp;
        }
        if (!first || ready_time(first) > time) return;
        start(nic, first);
    }
}

// Sets the timer of an armed queue to when it may next have a completion.
static void set_timer(struct cq *cq) {
    double time = 0;
    for (struct qp *qp = nics[nic_of(cq->base.context)].pairs; qp; qp = qp->next) {
        if (qp->base.send_cq != &cq->base || qp->done_count == qp->posted_count) continue;
        double next = qp->done_count < qp->started_count ? request_of(qp, qp->done_count)->done_at
                                                         : ready_time(qp);
        time = time && time < next ? time : next;
    }
    uint64_t at = cq->head != cq->tail ? 1 : time;
    if (!at) return;
    cq->is_armed = 0;
    struct itimerspec timer = {.it_value = {at / 1000000000, at % 1000000000}};
    timerfd_settime(cq->base.channel->fd, TFD_TIMER_ABSTIME, &timer, NULL);
}

static void queue(struct qp *qp, struct ibv_send_wr *wr, uint64_t len, double time) {
    bool is_read = wr->opcode == IBV_WR_RDMA_READ, is_fenced = wr->send_flags & IBV_SEND_FENCE;
    *request_of(qp, qp->posted_count++) = (struct request){
        wr->wr_id, len, time, 0, is_read, is_fenced, wr->send_flags & IBV_SEND_SIGNALED};
    instant_fence_count += is_fenced;
    if (len != 8 || wr->num_sge != 1) return;
    struct iovec ours = {(void *)wr->sg_list->addr, 8}, theirs = {(void *)wr->wr.rdma.remote_addr, 8};
    pid_t peer = setting("INSTANT_PEER", getpid());
    assert((is_read ? process_vm_readv : process_vm_writev)(peer, &ours, 1, &theirs, 1, 0) == 8);
}

static int post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct qp *qp = (struct qp *)base;
    struct cq *cq = (struct cq *)base->send_cq;
    uint64_t nic = nic_of(base->context), requests = 0, signals = 0, bytes = 0;
    double time = qp->requests ? now() : 0;
    pthread_mutex_lock(&nics[nic].mutex);
    assert(base->state == IBV_QPS_RTS);
    for (; wr; wr = wr->next, requests++) {
        assert(++qp->used_slot_count <= qp->cap.max_send_wr && wr->num_sge <= qp->cap.max_send_sge);
        uint64_t len = 0;
        for (int at = 0; at < wr->num_sge; at++) {
            assert(wr->sg_list[at].lkey % NIC_COUNT_MAX == nic);
            len += wr->sg_list[at].length;
        }
        bool is_signaled = wr->send_flags & IBV_SEND_SIGNALED;
        qp->requests ? queue(qp, wr, len, time) : complete(qp, wr->wr_id, is_signaled);
        signals += is_signaled;
        bytes += len;
    }
    instant_counts[nic].doorbells++;
    instant_counts[nic].requests += requests;
    instant_counts[nic].signals += signals;
    instant_counts[nic].bytes += bytes;
    instant_port_bytes[qp->port] += bytes;
    if (cq->is_armed) set_timer(cq);
    return pthread_mutex_unlock(&nics[nic].mutex);
}

static int poll_cq(struct ibv_cq *base, int count_max, struct ibv_wc *entries) {
    struct cq *cq = (struct cq *)base;
    struct nic *nic = &nics[nic_of(base->context)];
    int count = 0;
    pthread_mutex_lock(&nic->mutex);
    if (bytes_per_nanosecond) advance(nic);
    while (count < count_max && cq->head != cq->tail) {
        struct completion *next = &cq->ring[cq->head++ % base->cqe];
        entries[count++] = (struct ibv_wc){.wr_id = next->id};
        if (next->qp) next->qp->used_slot_count -= next->slot_count;
    }
    pthread_mutex_unlock(&nic->mutex);
    return count;
}

static int req_notify_cq(struct ibv_cq *base, int solicited_only) {
    struct cq *cq = (struct cq *)base;
    pthread_mutex_lock(&nics[nic_of(base->context)].mutex);
    cq->is_armed = 1;
    if (bytes_per_nanosecond) set_timer(cq);
    return pthread_mutex_unlock(&nics[nic_of(base->context)].mutex);
}

static int release(void *object) {
    free(object);
    return 0;
}

#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[NIC_COUNT_MAX];
    bytes_per_nanosecond = setting("INSTANT_GBITS", 0) / 8.0;
    round_trip = setting("INSTANT_TRIP", 13000);
    *count = setting("INSTANT_NICS", 1);
    for (int nic = 0; nic < *count; nic++) {
        list[nic] = &devices[nic];
        sprintf(devices[nic].name, "instant%d", nic);
    }
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    return NEW(struct ibv_context, .device = device,
               .async_fd = eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 1,
               .ops = {.post_send = post_send, .poll_cq = poll_cq, .req_notify_cq = req_notify_cq});
}

int ibv_close_device(struct ibv_context *context) {
    close(context->async_fd);
    return release(context);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){
        .max_mr_size = setting("INSTANT_REGION", UINT64_MAX),
        .max_qp_wr = setting("INSTANT_DEPTH", 32768),
        .vendor_id = setting("INSTANT_VENDOR", 0),
        .max_qp = 1 << 17, .max_cq = 1 << 17, .max_cqe = 1 << 22,
        .max_sge = 30, .max_sge_rd = 30, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16,
        .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    *(struct ibv_port_attr *)out = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096, .gid_tbl_len = 3};
    return 0;
}

// Only the last address is of this network namespace. All name the same interface.
ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t count_max, uint32_t flags, size_t entry_len) {
    uint32_t count = count_max < 3 ? 1 : 3;
    for (uint32_t at = 0; at < count; at++) {
        bool is_ours = at == count - 1;
        entries[at] = (struct ibv_gid_entry){
            .gid.raw = {[10] = 255, 255, is_ours ? 127 : 198, is_ours ? 0 : 18, at % 2,
                        is_ours ? 1 : 1 + nic_of(context)},
            .gid_index = at, .port_num = 1, .gid_type = IBV_GID_TYPE_ROCE_V2, .ndev_ifindex = 1};
    }
    return count;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_len) {
    return _ibv_query_gid_table(context, entry, 1, flags, entry_len) != 1;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    struct ibv_gid_entry entry;
    _ibv_query_gid_table(context, &entry, 1, 0, sizeof entry);
    *gid = entry.gid;
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova,
                                unsigned access) {
    assert(len <= setting("INSTANT_REGION", UINT64_MAX));
    instant_relaxed_count += !!(access & IBV_ACCESS_RELAXED_ORDERING);
    uint32_t key = ++last_number * NIC_COUNT_MAX + nic_of(pd->context);
    return NEW(struct ibv_mr, .addr = start, .length = len, .lkey = key, .rkey = key);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    return ibv_reg_mr_iova2(pd, start, len, (uintptr_t)start, access);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    return NEW(struct ibv_comp_channel, .fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    return release(channel);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int len, void *tag,
                             struct ibv_comp_channel *channel, int vector) {
    struct cq *cq = calloc(1, sizeof *cq + len * sizeof *cq->ring);
    cq->base = (struct ibv_cq){context, .channel = channel, .cq_context = tag, .cqe = len};
    return &cq->base;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **tag) {
    return eventfd_read(channel->fd, &(eventfd_t){0});
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *shape) {
    assert(shape->cap.max_send_wr <= setting("INSTANT_DEPTH", 32768));
    if (pair_count >= setting("INSTANT_PAIRS", UINT64_MAX)) return NULL;
    pair_count++;
    struct qp *qp = NEW(struct qp, .cap = shape->cap,
                        .base = {pd->context, .send_cq = shape->send_cq, .qp_num = ++last_number});
    if (!bytes_per_nanosecond) return &qp->base;
    struct nic *nic = &nics[nic_of(pd->context)];
    qp->requests = calloc(shape->cap.max_send_wr, sizeof *qp->requests);
    pthread_mutex_lock(&nic->mutex);
    qp->next = nic->pairs;
    nic->pairs = qp;
    pthread_mutex_unlock(&nic->mutex);
    return &qp->base;
}

int ibv_destroy_qp(struct ibv_qp *base) {
    struct qp *qp = (struct qp *)base;
    struct cq *cq = (struct cq *)base->send_cq;
    struct nic *nic = &nics[nic_of(base->context)];
    pthread_mutex_lock(&nic->mutex);
    for (struct qp **link = &nic->pairs; *link; link = &(*link)->next) {
        if (*link != qp) continue;
        *link = qp->next;
        break;
    }
    for (uint64_t at = cq->head; at < cq->tail; at++)
        if (cq->ring[at % cq->base.cqe].qp == qp) cq->ring[at % cq->base.cqe].qp = NULL;
    pthread_mutex_unlock(&nic->mutex);
    pair_count--;
    free(qp->requests);
    return release(qp);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask) {
    struct nic *nic = &nics[nic_of(qp->context)];
    if (attributes->qp_state == IBV_QPS_INIT) {
        if (attributes->pkey_index != setting("INSTANT_PKEY", 0)) return EINVAL;
        pthread_mutex_lock(&nic->mutex);
        ((struct qp *)qp)->port = nic->initialized_count++ % setting("INSTANT_PORTS", 1);
        pthread_mutex_unlock(&nic->mutex);
    }
    qp->state = attributes->qp_state;
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, context); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_fork_init(void) { return 0; }
void ibv_free_device_list(struct ibv_device **list) {}
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
int ibv_dealloc_pd(struct ibv_pd *pd) { return release(pd); }
int ibv_dereg_mr(struct ibv_mr *mr) { return release(mr); }
int ibv_destroy_cq(struct ibv_cq *cq) { return release(cq); }

// Mooncake links to these, and calls them only after a fault.
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) { abort(); }
void ibv_ack_async_event(struct ibv_async_event *event) { abort(); }
const char *ibv_event_type_str(enum ibv_event_type type) { abort(); }
const char *ibv_wc_status_str(enum ibv_wc_status status) { abort(); }
int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask,
                 struct ibv_qp_init_attr *shape) {
    abort();
}
