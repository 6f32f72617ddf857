// engine CASE [PEER ADDRESS]: one case of test_c_api.py.

#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <transfer_engine_c.h>
#include <unistd.h>

#include "check.h"

enum { COUNT = 256, LEN = 4096 };

static char memory[2][COUNT][LEN], text[256];
static const notify_msg_t DONE = {"request \"1\"", "d\xc3\xb6ne"};
static transfer_engine_t engine;
static segment_id_t peer;
static uint64_t address;

static transfer_engine_t start(void) {
    const char *metadata = getenv("METADATA");
    return createTransferEngine(metadata ? metadata : "P2PHANDSHAKE", "127.0.0.1:1", "", 0, 0);
}

static transfer_request_t request(int opcode, void *source, uint64_t offset) {
    return (transfer_request_t){opcode, source, peer, address + offset, LEN};
}

static int await(batch_id_t batch, size_t task) {
    transfer_status_t status;
    do {
        EQUAL(getTransferStatus(engine, batch, task, &status), 0);
    } while (status.status == STATUS_WAITING && usleep(100) == 0);
    EQUAL(status.transferred_bytes, status.status == STATUS_COMPLETED ? LEN : 0);
    return status.status;
}

// Block N, all of the byte N, goes to every other block of the peer, and comes back.
static void moves(void) {
    transfer_request_t requests[COUNT];
    batch_id_t batch = allocateBatchID(engine, 2 * COUNT);
    for (int opcode = OPCODE_WRITE, first = 0; first <= COUNT; opcode = OPCODE_READ, first += COUNT) {
        for (int at = 0; at < COUNT; at++) {
            if (!first) memset(memory[1][at], at, LEN);
            requests[at] = request(opcode, memory[opcode][at], 2 * at * LEN);
        }
        EQUAL(first ? submitTransferWithNotify(engine, batch, requests, COUNT, DONE)
                    : submitTransfer(engine, batch, requests, COUNT), 0);
        for (int at = 0; at < COUNT; at++) EQUAL(await(batch, first + at), STATUS_COMPLETED);
    }
    EQUAL(memcmp(memory[0], memory[1], sizeof memory[0]), 0);
    EQUAL(submitTransfer(engine, batch, requests, 1), 2);
    EQUAL(freeBatchID(engine, batch), 0);

    nic_load_stat_t nics[1];
    size_t count = 1;
    EQUAL(getNicLoadStats(engine, nics, &count) | showLinks(engine, text, sizeof text, 1), 0);
    printf("%zu %s %s\n", count, count ? nics[0].device_name : "-", text);
}

// A range that the peer refuses fails its own group alone, and the batch notifies nobody.
static void fails(void) {
    transfer_request_t requests[] = {
        request(OPCODE_WRITE, memory, 0),
        request(OPCODE_READ, memory[1], -LEN),
    };
    batch_id_t batch = allocateBatchID(engine, 2);
    EQUAL(submitTransferWithNotify(engine, batch, requests, 2, DONE), 0);
    EQUAL(await(batch, 0), STATUS_COMPLETED);
    EQUAL(await(batch, 1), STATUS_FAILED);
    EQUAL(freeBatchID(engine, batch), 0);
}

// The test freezes the peer meanwhile. The batch ends with its engine.
static void hangs(void) {
    puts("open");
    fflush(stdout);
    getchar();
    transfer_request_t read = request(OPCODE_READ, memory, 0);
    batch_id_t batch = allocateBatchID(engine, 1);
    EQUAL(submitTransfer(engine, batch, &read, 1), 0);
    EQUAL(freeBatchID(engine, batch), 4);
}

static void shuts_down(void) {
    enableGracefulShutdown(engine);
    int status;
    pid_t child = fork();
    if (!child) _exit(raise(SIGTERM));
    EQUAL(waitpid(child, &status, 0) == child && WIFSIGNALED(status), 1);
    // A child has none of its parent's handles, and can start an engine of its own.
    if (!(child = fork())) {
        EQUAL(syncSegmentCache(engine), -1);
        enableGracefulShutdown(createTransferEngine(getenv("METADATA"), "child", NULL, 0, 0));
        raise(SIGTERM);
        for (;;) pause();
    }
    EQUAL(waitpid(child, &status, 0) == child && WIFSIGNALED(status), 1);
    puts("up");
    fflush(stdout);
    getchar();
    exit(EXIT_SUCCESS);
}

static void notifies_itself(void) {
    int count;
    EQUAL(getNotifsFromEngine(engine, &count) == NULL && count == 0, 1);
    EQUAL(genNotifyInEngine(engine, LOCAL_SEGMENT, DONE), 0);
    notify_msg_t *notes = getNotifsFromEngine(engine, &count);
    EQUAL(count == 1 && !strcmp(notes->name, DONE.name) && !strcmp(notes->msg, DONE.msg), 1);
    EQUAL(freeNotifsMsgBuf(notes, count), 0);
    EQUAL(freeNotifsMsgBuf(notes, count), -1);
    EQUAL(freeNotifsMsgBuf(NULL, 0), 0);
}

// Every function, on a handle that is sound and on one that is not.
static void try_handle(transfer_engine_t handle, int is_bad) {
    char region[8];
    void *start = region;
    size_t count = 0;
    int note_count = 7;
    transfer_status_t status;
    transfer_request_t nothing = {0};
    EQUAL(getLocalIpAndPort(handle, text, sizeof text), -is_bad);
    EQUAL(openSegment(handle, text) | openSegmentNoCache(handle, text), -is_bad);
    EQUAL(closeSegment(handle, LOCAL_SEGMENT), -is_bad);
    EQUAL(installTransport(handle, "tcp", NULL) == NULL, is_bad);
    EQUAL(uninstallTransport(handle, "tcp"), -is_bad);
    EQUAL(discoverTopology(handle), -is_bad);
    EQUAL(syncSegmentCache(handle), -is_bad);
    EQUAL(removeLocalSegment(handle, text), -is_bad);
    EQUAL(warmupEfaSegment(handle, text), -is_bad);
    EQUAL(registerLocalMemory(handle, region, 8, NULL, 1), -is_bad);
    EQUAL(unregisterLocalMemory(handle, region), -is_bad);
    EQUAL(registerLocalMemoryBatch(handle, &(buffer_entry_t){region, 8}, 1, "cpu:0"), -is_bad);
    EQUAL(unregisterLocalMemoryBatch(handle, &start, 1), -is_bad);
    batch_id_t batch = allocateBatchID(handle, 2);
    EQUAL(batch == INVALID_BATCH, is_bad);
    EQUAL(submitTransfer(handle, batch, &nothing, 1), is_bad);
    EQUAL(submitTransferWithNotify(handle, batch, &nothing, 1, DONE), is_bad);
    EQUAL(getTransferStatus(handle, batch, 1, &status), is_bad);
    while (freeBatchID(handle, batch) == 4) usleep(100);
    EQUAL(freeBatchID(handle, batch), 1);
    EQUAL(genNotifyInEngine(handle, LOCAL_SEGMENT, DONE), -is_bad);
    freeNotifsMsgBuf(getNotifsFromEngine(handle, &note_count), note_count);
    EQUAL(note_count, is_bad ? 0 : 2);
    EQUAL(getNicLoadStats(handle, NULL, &count), is_bad);
    EQUAL(showLinks(handle, text, sizeof text, 0), -is_bad);
    if (is_bad) enableGracefulShutdown(handle);
    destroyTransferEngine(handle);
}

static void is_misused(void) {
    transfer_engine_t other = start();
    batch_id_t batch = allocateBatchID(engine, 1);
    EQUAL(freeBatchID(other, batch), 1);
    try_handle(other, 0);
    mooncake_store_t store = mooncake_store_create();
    transfer_engine_t bad[] = {other, NULL, store, text};
    for (int at = 0; at < 4; at++) try_handle(bad[at], 1);
    mooncake_store_destroy(store);
    notifies_itself();

    EQUAL(createTransferEngine(NULL, "127.0.0.1", NULL, 0, 0), NULL);
    EQUAL(createTransferEngine("P2PHANDSHAKE", "\xff", NULL, 0, 0), NULL);
    EQUAL(installTransport(engine, "rmda", NULL), NULL);
    EQUAL(installTransport(engine, "rdma", NULL), NULL);
    EQUAL(getLocalIpAndPort(engine, NULL, 9) & getLocalIpAndPort(engine, text, 0), -1);
    EQUAL(getLocalIpAndPort(engine, text, 4) | strcmp(text, "127"), 0);
    EQUAL(openSegment(engine, NULL) & closeSegment(engine, 9), -1);
    EQUAL(registerLocalMemory(engine, memory, 8, "*", 1), -7);
    EQUAL(unregisterLocalMemory(engine, text), -3);
    EQUAL(registerLocalMemoryBatch(engine, NULL, 1, "*"), -1);
    EQUAL(unregisterLocalMemoryBatch(engine, (void **)memory, SIZE_MAX), -1);
    EQUAL(submitTransfer(engine, batch, NULL, 1), 1);
    EQUAL(submitTransfer(engine, batch, &(transfer_request_t){.opcode = 2}, 1), 1);
    EQUAL(submitTransfer(engine, batch, &(transfer_request_t){.target_id = -1}, 1), 1);
    EQUAL(submitTransferWithNotify(engine, batch, NULL, 0, DONE), 1);
    EQUAL(genNotifyInEngine(engine, LOCAL_SEGMENT, (notify_msg_t){0}), -1);
    EQUAL(getTransferStatus(engine, batch, 0, &(transfer_status_t){0}), 1);
    EQUAL(getTransferStatus(engine, batch, 0, NULL) & getNicLoadStats(engine, NULL, NULL), 1);
    EQUAL(getNotifsFromEngine(engine, NULL), NULL);
}

static void install_rdma(void *matrix) {
    char before[sizeof text];
    EQUAL(getLocalIpAndPort(engine, before, sizeof before), 0);
    EQUAL(installTransport(engine, "rdma", (void *[]){"{", NULL}), NULL);
    EQUAL(installTransport(engine, "rdma", (void *[]){matrix, NULL}) != NULL, 1);
    EQUAL(installTransport(engine, "nvlink", NULL) != NULL, 1);
    EQUAL(getLocalIpAndPort(engine, text, sizeof text) | strcmp(text, before), 0);
}

int main(int count, char **words) {
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        {"moves", moves},           {"fails", fails},           {"hangs", hangs},
        {"shuts_down", shuts_down}, {"is_misused", is_misused},
    };
    size_t at = 0;
    while (strcmp(cases[at].name, words[1])) EQUAL(++at < sizeof cases / sizeof *cases, 1);
    engine = start();
    if (getenv("MATRIX")) install_rdma(getenv("MATRIX"));
    EQUAL(registerLocalMemory(engine, memory, sizeof memory, "*", 1), 0);
    if (count == 4) {
        peer = openSegment(engine, words[2]);
        EQUAL(peer > 0 && openSegmentNoCache(engine, words[2]) == peer, 1);
        address = strtoull(words[3], NULL, 10);
    }
    cases[at].run();
    destroyTransferEngine(engine);
}
