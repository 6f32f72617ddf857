// Joins the pool of a `kvferry master`, puts a block, and reads it back.
//
//   cc share_cache.c $(pkg-config --cflags --libs kvferry) && ./a.out 127.0.0.1:50051

#include <kvferry.h>
#include <stdio.h>

int main(int argc, char **argv) {
    const char *master = argc > 1 ? argv[1] : "127.0.0.1:50051";
    static char computed[] = "keys and values", found[64];

    // Each call logs the cause of its failure.
    mooncake_store_t store = mooncake_store_create();
    int is_well =
        mooncake_store_setup(store, "127.0.0.1", "P2PHANDSHAKE", 16 << 20, 0, "tcp", "", master) == 0 &&
        mooncake_store_put(store, "block", computed, sizeof computed, NULL) == 0 &&
        mooncake_store_get_into(store, "block", found, sizeof found) == sizeof computed;
    if (is_well) puts(found);
    mooncake_store_destroy(store);
    return !is_well;
}
