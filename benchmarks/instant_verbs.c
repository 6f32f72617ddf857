// A libibverbs whose NICs complete every request at once and move nothing, so that what is left is
// the caller's own cost. It counts what it is given, and aborts on what a real NIC would refuse.
//
// INSTANT_NICS is the number of NICs, INSTANT_DEPTH the longest send queue, INSTANT_REGION the
// longest registration, and INSTANT_PAIRS the most queue pairs at once.

#include <assert.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { NIC_COUNT_MAX = 32 };

// For benchmarks and tests to read.
struct {
    _Atomic uint64_t doorbells, requests, signals, bytes;
} instant_counts[NIC_COUNT_MAX];

struct qp {
    struct ibv_qp base;
    struct ibv_qp_cap cap;
    // As on a real NIC, a request keeps its slot until its own or a later completion is polled.
    uint32_t used_slot_count, unsignalled_count;
};

struct completion {
    uint64_t id;
    struct qp *qp;
    uint32_t slot_count;
};

// `base.mutex` guards it and its queue pairs.
struct cq {
    struct ibv_cq base;
    uint64_t head, tail;
    int is_armed;
    struct completion ring[];
};

static struct ibv_device devices[NIC_COUNT_MAX];
static _Atomic uint32_t last_number, pair_count;

static uint64_t setting(const char *name, uint64_t usual) {
    return getenv(name) ? strtoull(getenv(name), NULL, 10) : usual;
}

static uint32_t nic_of(struct ibv_context *context) { return context->device - devices; }

static int post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct qp *qp = (struct qp *)base;
    struct cq *cq = (struct cq *)base->send_cq;
    pthread_mutex_lock(&cq->base.mutex);
    uint64_t nic = nic_of(base->context), requests = 0, bytes = 0, tail = cq->tail;
    assert(base->state == IBV_QPS_RTS);
    for (; wr; wr = wr->next, requests++) {
        assert(++qp->used_slot_count <= qp->cap.max_send_wr && wr->num_sge <= qp->cap.max_send_sge);
        for (int at = 0; at < wr->num_sge; at++) {
            assert(wr->sg_list[at].lkey % NIC_COUNT_MAX == nic);
            bytes += wr->sg_list[at].length;
        }
        qp->unsignalled_count++;
        if (wr->send_flags & IBV_SEND_SIGNALED) {
            assert(cq->tail - cq->head < cq->base.cqe);
            cq->ring[cq->tail++ % cq->base.cqe] =
                (struct completion){wr->wr_id, qp, qp->unsignalled_count};
            qp->unsignalled_count = 0;
        }
    }
    instant_counts[nic].doorbells++;
    instant_counts[nic].requests += requests;
    instant_counts[nic].signals += cq->tail - tail;
    instant_counts[nic].bytes += bytes;
    if (cq->is_armed && cq->tail != tail) {
        cq->is_armed = 0;
        eventfd_write(cq->base.channel->fd, 1);
    }
    return pthread_mutex_unlock(&cq->base.mutex);
}

static int poll_cq(struct ibv_cq *base, int count_max, struct ibv_wc *entries) {
    struct cq *cq = (struct cq *)base;
    int count = 0;
    pthread_mutex_lock(&base->mutex);
    while (count < count_max && cq->head != cq->tail) {
        struct completion *next = &cq->ring[cq->head++ % base->cqe];
        entries[count++] = (struct ibv_wc){.wr_id = next->id};
        next->qp->used_slot_count -= next->slot_count;
    }
    pthread_mutex_unlock(&base->mutex);
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
    ((struct cq *)cq)->is_armed = 1;
    return 0;
}

static int release(void *object) {
    free(object);
    return 0;
}

#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[NIC_COUNT_MAX];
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
        .max_qp = 1 << 17, .max_cq = 1 << 17, .max_cqe = 1 << 22,
        .max_sge = 30, .max_sge_rd = 30, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16,
        .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    *(struct ibv_port_attr *)out = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096, .gid_tbl_len = 1};
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t count_max, uint32_t flags, size_t entry_len) {
    *entries = (struct ibv_gid_entry){
        .gid.raw = {[10] = 255, 255, 192, 0, 2, 1 + nic_of(context)},
        .port_num = 1, .gid_type = IBV_GID_TYPE_ROCE_V2};
    return 1;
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
    uint32_t key = ++last_number * NIC_COUNT_MAX + nic_of(pd->context);
    return NEW(struct ibv_mr, .addr = start, .length = len, .lkey = key, .rkey = key);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    return ibv_reg_mr_iova2(pd, start, len, (uintptr_t)start, access);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    return NEW(struct ibv_comp_channel, .fd = eventfd(0, EFD_CLOEXEC));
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
    return NEW(struct qp, .cap = shape->cap,
               .base = {pd->context, .send_cq = shape->send_cq, .qp_num = ++last_number});
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    pair_count--;
    return release(qp);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask) {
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
