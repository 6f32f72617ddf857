/* Mooncake's C API on kvferry. docs/c.md is its manual.
 *
 * A function that gives an int gives 0 or a negative code, unless it says otherwise, and logs the
 * cause of a failure to standard error. Strings are copied. A null pointer or a stale handle is an
 * error; any other pointer must be valid. */

#ifndef KVFERRY_H
#define KVFERRY_H

/* cbindgen makes this file from bindings/c/src. */

#include <stddef.h>
#include <stdint.h>

#define OPCODE_READ 0

#define OPCODE_WRITE 1

// The request is under way.
#define STATUS_WAITING 0

// Never given.
#define STATUS_PENDING 1

// Never given.
#define STATUS_INVALID 2

// The engine was shut down during the request.
#define STATUS_CANCELED 3

// Every byte is in the destination's memory.
#define STATUS_COMPLETED 4

// Never given, since callers that wait for `STATUS_COMPLETED` or `STATUS_FAILED` would hang.
#define STATUS_TIMEOUT 5

// The destination is undefined, and the log has the cause.
#define STATUS_FAILED 6

// Keeps a soft pin that the key has.
#define MOONCAKE_SOFT_PIN_PRESERVE 0

// The object is evicted only when no other can be.
#define MOONCAKE_SOFT_PIN_ENABLE 1

#define MOONCAKE_SOFT_PIN_DISABLE 2

// An engine. Any number of threads can share one.
typedef void *transfer_engine_t;

// A transport, or null if it could not be installed. The value has no other use.
typedef void *transport_t;

// A batch of requests.
typedef uint64_t batch_id_t;

// A peer. It stays valid as long as the engine, even if that peer restarts.
typedef int32_t segment_id_t;

// Bytes to move.
struct transfer_request {
  int opcode;
  // The local address, in either direction.
  void *source;
  segment_id_t target_id;
  // The address in the peer.
  uint64_t target_offset;
  uint64_t length;
};

typedef struct transfer_request transfer_request_t;

// A notification.
struct notify_msg {
  char *name;
  char *msg;
};

typedef struct notify_msg notify_msg_t;

// How a request stands.
struct transfer_status {
  int status;
  // The bytes moved, which are 0 until the request is completed.
  uint64_t transferred_bytes;
};

typedef struct transfer_status transfer_status_t;

// The load of one RDMA NIC.
struct nic_load_stat {
  char device_name[64];
  // The bytes that this engine has under way on the NIC.
  uint64_t inflight_bytes;
  // Always 0: rails are chosen by `inflight_bytes` alone.
  double ewma_bandwidth_bps;
};

typedef struct nic_load_stat nic_load_stat_t;

// A region of memory.
struct buffer_entry {
  void *addr;
  size_t length;
};

typedef struct buffer_entry buffer_entry_t;

// A client of a pool. Any number of threads can share one.
typedef void *mooncake_store_t;

// The options of a put. Null, or one that is all zeros, asks for one replica with no pin.
struct mooncake_replicate_config {
  size_t replica_num;
  // The object is never evicted.
  int with_hard_pin;
  // The names of the segments to try first.
  const char* *preferred_segments;
  size_t preferred_segments_count;
  int soft_pin_action;
  // Whether `soft_pin_ttl_ms` counts. Otherwise a soft pin lasts for the master's default.
  int has_soft_pin_ttl;
  uint64_t soft_pin_ttl_ms;
};

typedef struct mooncake_replicate_config mooncake_replicate_config_t;

// Another name for `segment_id_t`.
typedef int32_t segment_handle_t;

#define INVALID_BATCH UINT64_MAX

// The engine itself.
#define LOCAL_SEGMENT 0

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Starts an engine, or gives null. It takes a free port, whatever `local_server_name` says, and
// ignores `ip_or_host_name` and `rpc_port`. It always has TCP, and with `auto_discover` also RDMA
// if the machine has a NIC for that.
transfer_engine_t createTransferEngine(const char* metadata_conn_string,
                                       const char* local_server_name,
                                       const char* ip_or_host_name,
                                       uint64_t rpc_port,
                                       int auto_discover);

// Cancels the engine's transfers and cuts off its peers. Its memory may then be freed, unless this
// logs that a frozen peer of this host is in the middle of a copy; `unregisterLocalMemory` returns
// that as a code.
void destroyTransferEngine(transfer_engine_t engine);

// Adds "rdma" or "ascend", which must come before any memory is registered or moved. `args` is
// null, or `args[0]` is null or a priority matrix in JSON.
transport_t installTransport(transfer_engine_t engine, const char* proto, void **args);

// Does nothing, as in Mooncake.
int uninstallTransport(transfer_engine_t engine, const char* proto);

// Checks the settings for NICs. An engine finds its NICs when it gets RDMA.
int discoverTopology(transfer_engine_t engine);

// Writes the engine's `host:port`, cut to fit, and without brackets around an IPv6 address.
int getLocalIpAndPort(transfer_engine_t engine, char *buf_out, size_t buf_len);

// A batch for up to `batch_size` requests, or `INVALID_BATCH`.
batch_id_t allocateBatchID(transfer_engine_t engine, size_t batch_size);

// Starts the requests, whose local memory must stay valid until they are over. Those of one call
// that have the same peer and opcode succeed or fail together.
//
// Gives 0, or 2 if the batch lacks the room, or else 1; then none is started.
int submitTransfer(transfer_engine_t engine,
                   batch_id_t batch_id,
                   const transfer_request_t *entries,
                   size_t count);

// Starts the requests as `submitTransfer` does. The call that first sees the whole batch completed
// sends the notification to the peer of `entries[0]`, and gives 1 if it cannot.
int submitTransferWithNotify(transfer_engine_t engine,
                             batch_id_t batch_id,
                             const transfer_request_t *entries,
                             size_t count,
                             notify_msg_t notify_msg);

// Tells how a request stands, by its position in the batch. Gives 0 or 1.
int getTransferStatus(transfer_engine_t engine,
                      batch_id_t batch_id,
                      size_t task_id,
                      transfer_status_t *status);

// Gives 0, or 4 while a request is under way, or else 1.
int freeBatchID(transfer_engine_t engine, batch_id_t batch_id);

// `count` is the room in `stats`, and becomes the number of RDMA NICs in use. Gives 0 or 1.
int getNicLoadStats(transfer_engine_t engine, nic_load_stat_t *stats, size_t *count);

// Writes the names of the RDMA NICs in use, cut to fit: one on each line, or as `{"nics":[...]}`.
int showLinks(transfer_engine_t engine, char *buf_out, size_t buf_len, int json);

// Lets peers read and write a region, which must stay allocated until it is unregistered. They may
// do so whatever `remote_accessible` says. `location` is null, "*", or such as "npu:0".
int registerLocalMemory(transfer_engine_t engine,
                        void *addr,
                        size_t length,
                        const char* location,
                        int remote_accessible);

// Registers all of the regions, or none.
int registerLocalMemoryBatch(transfer_engine_t engine,
                             const buffer_entry_t *buffer_list,
                             size_t buffer_len,
                             const char* location);

// After success, no peer reads or writes the region that starts at `addr`.
int unregisterLocalMemory(transfer_engine_t engine, void *addr);

// An unknown address is an error, but does not keep the other regions registered.
int unregisterLocalMemoryBatch(transfer_engine_t engine, void *const *addr_list, size_t addr_len);

// Sends a notification now. Success means that the peer has it.
int genNotifyInEngine(transfer_engine_t engine, uint64_t target_id, notify_msg_t notify_msg);

// Takes the notifications that have come, and sets `size` to their number. With none, gives null.
notify_msg_t *getNotifsFromEngine(transfer_engine_t engine, int *size);

// Frees what `getNotifsFromEngine` gave, with its strings.
int freeNotifsMsgBuf(notify_msg_t *msg, int size);

// Connects to a peer, and gives its id or a negative code.
segment_id_t openSegment(transfer_engine_t engine, const char* segment_name);

// Looks the peer up again, and then works as `openSegment`.
segment_id_t openSegmentNoCache(transfer_engine_t engine, const char* segment_name);

// Does nothing, as in Mooncake.
int closeSegment(transfer_engine_t engine, segment_id_t segment_id);

// Does nothing: the engine notices by itself when a peer or its memory has changed.
int syncSegmentCache(transfer_engine_t engine);

// Does nothing: the engine notices by itself when a peer or its memory has changed.
int removeLocalSegment(transfer_engine_t engine, const char* segment_name);

// Does nothing, as in a Mooncake that has no EFA.
int warmupEfaSegment(transfer_engine_t engine, const char* segment_name);

// Closes the engine at exit, and on SIGINT and SIGTERM, which then end the process.
void enableGracefulShutdown(transfer_engine_t engine);

// A store that is yet to be set up.
mooncake_store_t mooncake_store_create(void);

// Leaves the pool. The objects in its segment vanish.
void mooncake_store_destroy(mooncake_store_t store);

// Joins a pool in place of any earlier one, and lends it `global_segment_size` bytes. Gives 0 or
// -1. `protocol` and `device_name` may be null, and `local_buffer_size` is not needed.
int mooncake_store_setup(mooncake_store_t store,
                         const char* local_hostname,
                         const char* metadata_server,
                         uint64_t global_segment_size,
                         uint64_t local_buffer_size,
                         const char* protocol,
                         const char* device_name,
                         const char* master_server_addr);

// 0 if the master answers, 1 before the setup, 2 if the master fails, and -1 for a bad handle.
int mooncake_store_health_check(mooncake_store_t store);

// Writes the name of the store's segment, cut to fit.
int mooncake_store_get_hostname(mooncake_store_t store, char *buf_out, size_t buf_len);

// Over RDMA, all calls but `mooncake_store_put` need their buffers to be registered. A buffer must
// stay allocated until it is unregistered.
int mooncake_store_register_buffer(mooncake_store_t store, void *buffer, size_t size);

// After success, the buffer may be freed.
int mooncake_store_unregister_buffer(mooncake_store_t store, void *buffer);

// 1 if the key has an object, which is then leased, 0 if not, or a negative code.
int mooncake_store_is_exist(mooncake_store_t store, const char* key);

// Answers as `mooncake_store_is_exist` for each key. Like every batch call, this gives 0 once it
// has filled `results_out`.
int mooncake_store_batch_is_exist(mooncake_store_t store,
                                  const char* *keys,
                                  size_t count,
                                  int *results_out);

// The length of the key's object, or a negative code: -704 if it has none.
int64_t mooncake_store_get_size(mooncake_store_t store, const char* key);

// Removes an object. A leased one needs `force`, and otherwise gives -706.
int mooncake_store_remove(mooncake_store_t store, const char* key, int force);

// Removes the objects in whose keys `pattern` finds a match, and gives their number.
int64_t mooncake_store_remove_by_regex(mooncake_store_t store, const char* pattern, int force);

// Removes all objects, and gives their number.
int64_t mooncake_store_remove_all(mooncake_store_t store, int force);

// Stores a value. If the key has one already, that stays, and this succeeds.
int mooncake_store_put(mooncake_store_t store,
                       const char* key,
                       const void *value,
                       size_t size,
                       const mooncake_replicate_config_t *config);

// Stores a value as `mooncake_store_put` does, with no copy on the way.
int mooncake_store_put_from(mooncake_store_t store,
                            const char* key,
                            void *buffer,
                            size_t size,
                            const mooncake_replicate_config_t *config);

// Stores a value for each key, as `mooncake_store_put_from` does.
int mooncake_store_batch_put_from(mooncake_store_t store,
                                  const char* *keys,
                                  void *const *buffers,
                                  const size_t *sizes,
                                  size_t count,
                                  const mooncake_replicate_config_t *config,
                                  int *results_out);

// Reads an object, and gives its length or a negative code: -704 if the key has none.
int64_t mooncake_store_get_into(mooncake_store_t store, const char* key, void *buffer, size_t size);

// Reads the object of each key, as `mooncake_store_get_into` does.
int mooncake_store_batch_get_into(mooncake_store_t store,
                                  const char* *keys,
                                  void *const *buffers,
                                  const size_t *sizes,
                                  size_t count,
                                  int64_t *results_out);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KVFERRY_H */
