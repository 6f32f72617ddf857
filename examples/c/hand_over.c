// Writes a buffer into a second engine's memory, and tells that engine that it has arrived.
//
//   cc hand_over.c $(pkg-config --cflags --libs kvferry)

#include <kvferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// kvferry has logged the cause.
static void check(int is_well) {
    if (!is_well) exit(EXIT_FAILURE);
}

int main(void) {
    static char cache[4096], computed[4096] = "keys and values";
    char name[256];

    transfer_engine_t decode = createTransferEngine("P2PHANDSHAKE", "127.0.0.1", NULL, 0, 1);
    check(decode && getLocalIpAndPort(decode, name, sizeof name) == 0);
    check(registerLocalMemory(decode, cache, sizeof cache, "*", 1) == 0);

    // This would be another process, which learns `name` and the address of `cache` by any means.
    transfer_engine_t prefill = createTransferEngine("P2PHANDSHAKE", "127.0.0.1", NULL, 0, 1);
    check(prefill && registerLocalMemory(prefill, computed, sizeof computed, "*", 1) == 0);
    transfer_request_t request = {
        .opcode = OPCODE_WRITE,
        .source = computed,
        .target_id = openSegment(prefill, name),
        .target_offset = (uintptr_t)cache,
        .length = sizeof computed,
    };
    batch_id_t batch = allocateBatchID(prefill, 1);
    notify_msg_t done = {.name = "request-1", .msg = "done"};
    check(submitTransferWithNotify(prefill, batch, &request, 1, done) == 0);
    transfer_status_t status;
    do {
        usleep(100);
        check(getTransferStatus(prefill, batch, 0, &status) == 0);
    } while (status.status == STATUS_WAITING);
    check(status.status == STATUS_COMPLETED && freeBatchID(prefill, batch) == 0);

    int count;
    notify_msg_t *notes = getNotifsFromEngine(decode, &count);
    check(count == 1);
    printf("%s is %s: %s\n", notes[0].name, notes[0].msg, cache);
    freeNotifsMsgBuf(notes, count);

    destroyTransferEngine(prefill);
    destroyTransferEngine(decode);
}
