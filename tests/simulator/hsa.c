// ROCm's runtime, as far as it tells whose memory an address is.
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

enum { LEN = 1 << 20, GPU_AGENT = 7, AGENT_INFO_DEVICE = 17 };

typedef struct {
    uint32_t size, type;
    void *agentBaseAddress, *hostBaseAddress;
    size_t sizeInBytes;
    void *userData;
    uint64_t agentOwner;
} PointerInfo;

static char *memory;

// The CPU faults on it.
void *sim_allocate(void) {
    return memory = mmap(0, LEN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

int hsa_amd_pointer_info(const char *address, PointerInfo *info, void *allocate, uint32_t *count,
                         void *agents) {
    if (info->size < sizeof *info) return 1;
    info->type = memory && memory <= address && address < memory + LEN;
    info->agentOwner = GPU_AGENT;
    return 0;
}

int hsa_agent_get_info(uint64_t agent, int attribute, uint32_t *value) {
    *value = agent == GPU_AGENT;
    return attribute != AGENT_INFO_DEVICE;
}
