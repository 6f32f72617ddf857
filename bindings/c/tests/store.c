// store MASTER: the store's case of test_c_api.py. The pool has "theirs", and is left with "ours".

#include <store_c.h>
#include <string.h>

#include "check.h"

static char buffers[2][16] = {"first", "second"};
static const char *keys[] = {"a/1", "a/2"};
static void *starts[] = {buffers[0], buffers[1]};
static const size_t sizes[] = {6, 7};

static void refuses(mooncake_store_t store, int code) {
    int results[2];
    int64_t lens[2];
    EQUAL(mooncake_store_put(store, "k", "v", 1, NULL), code);
    EQUAL(mooncake_store_put_from(store, "k", buffers, 1, NULL), code);
    EQUAL(mooncake_store_batch_put_from(store, keys, starts, sizes, 2, NULL, results), code);
    EQUAL(mooncake_store_get_into(store, "k", buffers, 1), code);
    EQUAL(mooncake_store_batch_get_into(store, keys, starts, sizes, 2, lens), code);
    EQUAL(mooncake_store_is_exist(store, "k"), code);
    EQUAL(mooncake_store_batch_is_exist(store, keys, 2, results), code);
    EQUAL(mooncake_store_get_size(store, "k"), code);
    EQUAL(mooncake_store_get_hostname(store, buffers[0], 16), code);
    EQUAL(mooncake_store_remove(store, "k", 0), code);
    EQUAL(mooncake_store_remove_by_regex(store, "k", 0), code);
    EQUAL(mooncake_store_remove_all(store, 0), code);
    EQUAL(mooncake_store_register_buffer(store, buffers, 1), code);
    EQUAL(mooncake_store_unregister_buffer(store, buffers), code);
    EQUAL(mooncake_store_health_check(store), code == -1 ? -1 : 1);
}

static void moves_batches(mooncake_store_t store) {
    int results[2];
    int64_t lens[2];
    EQUAL(mooncake_store_register_buffer(store, buffers, sizeof buffers), 0);
    EQUAL(mooncake_store_batch_put_from(store, keys, starts, sizes, 2, NULL, results), 0);
    EQUAL(results[0] | results[1], 0);
    EQUAL(mooncake_store_remove(store, keys[0], 0), 0);
    EQUAL(mooncake_store_batch_is_exist(store, keys, 2, results), 0);
    EQUAL(results[0] == 0 && results[1] == 1, 1);
    memset(buffers, 0, sizeof buffers);
    EQUAL(mooncake_store_batch_get_into(store, keys, starts, sizes, 2, lens), 0);
    EQUAL(lens[0] == -704 && lens[1] == 7 && !strcmp(buffers[1], "second"), 1);
    EQUAL(mooncake_store_remove(store, keys[1], 0), -706);
    EQUAL(mooncake_store_remove_by_regex(store, "^a/", 1), 1);
    EQUAL(mooncake_store_unregister_buffer(store, buffers), 0);
}

static void checks_arguments(mooncake_store_t store) {
    const char *no_keys[] = {NULL};
    int result;
    EQUAL(mooncake_store_put(store, NULL, "v", 1, NULL) & mooncake_store_put(store, "k", NULL, 1, NULL), -1);
    EQUAL(mooncake_store_put(store, "k", "v", 0, NULL), -600);
    EQUAL(mooncake_store_put(store, "k", "v", 1, &(mooncake_replicate_config_t){.soft_pin_action = 9}), -1);
    EQUAL(mooncake_store_put(store, "k", "v", 1, &(mooncake_replicate_config_t){.has_soft_pin_ttl = 1}), -600);
    EQUAL(mooncake_store_get_into(store, "theirs", buffers, 1), -600);
    EQUAL(mooncake_store_batch_is_exist(store, no_keys, 1, &result), -1);
    EQUAL(mooncake_store_batch_get_into(store, keys, starts, sizes, 2, NULL), -1);
    EQUAL(mooncake_store_remove_by_regex(store, "(", 0), -600);
    EQUAL(mooncake_store_get_size(store, "k"), -704);
}

int main(int count, char **words) {
    EQUAL(count, 2);
    char name[64];
    mooncake_store_t store = mooncake_store_create();
    refuses(store, -600);
    EQUAL(mooncake_store_setup(store, "127.0.0.1", "P2PHANDSHAKE", 0, 0, "tpc", "", words[1]), -1);
    EQUAL(mooncake_store_setup(store, "127.0.0.1", "P2PHANDSHAKE", 1 << 20, 0, NULL, NULL, words[1]), 0);
    EQUAL(mooncake_store_health_check(store) | mooncake_store_get_hostname(store, name, sizeof name), 0);
    moves_batches(store);
    checks_arguments(store);

    EQUAL(mooncake_store_get_size(store, "theirs"), 7);
    EQUAL(mooncake_store_get_into(store, "theirs", buffers, 16) == 7 && !strcmp(*buffers, "Python"), 1);
    EQUAL(mooncake_store_remove_all(store, 1), 1);
    // The first goes with this store's segment, and the second has another replica.
    mooncake_replicate_config_t config = {.preferred_segments = (const char *[]){name}, .preferred_segments_count = 1};
    EQUAL(mooncake_store_put_from(store, "lost", "C", 1, &config), 0);
    config.replica_num = 2;
    EQUAL(mooncake_store_put(store, "ours", "C", 1, &config), 0);
    EQUAL(mooncake_store_is_exist(store, "lost"), 1);

    mooncake_store_destroy(store);
    refuses(store, -1);
    refuses(NULL, -1);
    mooncake_store_destroy(store);
}
