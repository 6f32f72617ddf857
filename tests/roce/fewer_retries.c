// Preloaded into Mooncake. It asks for 7 retries, at which Soft-RoCE, unlike a NIC, never gives up.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask) {
    __typeof__(ibv_modify_qp) *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), __func__);
    attributes->retry_cnt = 6;
    return real(qp, attributes, mask);
}
