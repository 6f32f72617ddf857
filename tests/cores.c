// Preloaded, it has the process believe that it may use CORE_COUNT cores.

#define _GNU_SOURCE
#include <sched.h>
#include <stdlib.h>

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *cores) {
    (void)pid;
    CPU_ZERO_S(size, cores);
    for (int core = 0; core < atoi(getenv("CORE_COUNT")); core++) {
        CPU_SET_S(core, size, cores);
    }
    return 0;
}
