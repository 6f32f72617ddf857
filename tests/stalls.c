// Preloaded, it makes a short moment of the same-host path long enough to test.

#define _GNU_SOURCE
#include <signal.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

// Freezes the process just before a write whose last range has 99 bytes.
ssize_t process_vm_writev(pid_t pid, const struct iovec *local, unsigned long local_count,
                          const struct iovec *remote, unsigned long remote_count,
                          unsigned long flags) {
    if (remote[remote_count - 1].iov_len == 99) {
        raise(SIGSTOP);
    }
    return syscall(SYS_process_vm_writev, pid, local, local_count, remote, remote_count, flags);
}
