// Preloaded, it lets Soft-RoCE register a simulated device's memory as the simulator's settings
// allow, and makes it refuse the driver's host memory. kvferry finds verbs by dlsym.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

void *sim_for_nic(void *address, bool by_dma_buf);
static void *(*register_really)(void *, void *, size_t, uint64_t, unsigned);

static void *register_at(void *domain, void *bytes, size_t len, uint64_t address, unsigned access) {
    errno = EFAULT;
    return bytes ? register_really(domain, bytes, len, address, access) : NULL;
}

static void *register_memory(void *domain, void *start, size_t len, uint64_t address,
                             unsigned access) {
    return register_at(domain, sim_for_nic(start, false), len, address, access);
}

static void *register_dma_buf(void *domain, uint64_t offset, size_t len, uint64_t address, int file,
                              int access) {
    char *start;
    bool is_open = pread(file, &start, sizeof start, 0) == sizeof start;
    return register_at(domain, is_open ? sim_for_nic(start + offset, true) : NULL, len, address,
                       access);
}

void *dlsym(void *library, const char *name) {
    void *(*look_up)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    if (!strcmp(name, "ibv_reg_dmabuf_mr")) return register_dma_buf;
    if (strcmp(name, "ibv_reg_mr_iova2")) return look_up(library, name);
    register_really = look_up(library, name);
    return register_memory;
}
