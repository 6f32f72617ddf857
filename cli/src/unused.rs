//! Mooncake's flags and variables that have no effect here, and the one warning for all of them.

use std::{env, sync::Once};

/// The flags of `mooncake_master` and `mooncake_client`, and of their libraries, that we lack. A
/// name that ends in `_` stands for all that start with it.
const FLAGS: &str = "allocation_strategy alsologtoemail alsologtostderr batch_oplog_retry_timeout_sec \
    cleanup_expired_on_restore colorlogtostderr cxl_ drop_log_memory dynamic_replication_ enable_cxl \
    enable_disk_eviction enable_metadata_cleanup_on_timeout enable_metric_reporting enable_oplog \
    enable_oplog_snapshot enable_snapshot enable_snapshot_restore etcd_max_send_message_bytes \
    global_file_segment_size ha_leader_lease_ttl_sec handler_worker_thread_num kv_events_tenant_id \
    local_buffer_size log_backtrace_at log_dir log_link log_prefix logbuflevel logbufsecs \
    logemaillevel logfile_mode logmailer logtostderr max_log_size max_retry_attempts max_threads \
    max_total_ memory_allocator minloglevel mmap_arena_pool_size nof_ offload_cap_ratio \
    offload_force_evict offload_on_evict offloading_queue_limit oplog_ pending_task_timeout_sec \
    pod_name pod_namespace processing_task_timeout_sec promotion_ put_start_release_timeout_sec \
    quota_bytes root_fs_dir rpc_conn_timeout_seconds rpc_enable_tcp_no_delay rpc_thread_num snapshot_ \
    start_offload_rpc_server stderrthreshold stop_logging_if_full_disk symbolize_stacktrace \
    tenant_eviction_high_watermark_ratio tenant_quota_ threads use_mmap_arena_allocator v vmodule";

/// Variables that start with one of these are Mooncake's library's.
const PREFIXES: [&str; 4] = ["MC_", "MOONCAKE_OFFLOAD_", "MOONCAKE_DFS_", "MOONCAKE_ETCD_"];
/// Those that have their effect here. A test holds this list against the code.
const USED_VARIABLES: &str = "MC_CUSTOM_TOPO_JSON MC_FORCE_HCA MC_FORCE_TCP MC_GID_INDEX \
    MC_HANDSHAKE_CONNECT_TIMEOUT MC_HANDSHAKE_MAX_LENGTH MC_HANDSHAKE_PORT MC_IB_PCI_RELAXED_ORDERING \
    MC_IB_PORT MC_IB_SL MC_IB_TC MC_LEGACY_RPC_PORT_BINDING MC_LOG_LEVEL MC_MAX_MR_SIZE \
    MC_MAX_PRC_PORT MC_MAX_RPC_PORT MC_METADATA_CLUSTER_ID MC_MIN_PRC_PORT MC_MIN_RPC_PORT \
    MC_MS_FILTERS MC_MTU MC_NUM_QP_PER_EP MC_PKEY_INDEX MC_REDIS_DB_INDEX MC_REDIS_PASSWORD \
    MC_REDIS_USERNAME MC_STORE_CLIENT_SETUP_RETRIES MC_STORE_CLUSTER_ID MC_STORE_HUGEPAGE_SIZE \
    MC_STORE_USE_HUGEPAGE MC_TCP_BIND_ADDRESS MC_TCP_PROTO MC_TE_FILTERS MC_TRANSFER_TIMEOUT \
    MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE MOONCAKE_OFFLOAD_ENABLED \
    MOONCAKE_OFFLOAD_FILE_STORAGE_PATH MOONCAKE_OFFLOAD_TOTAL_KEYS_LIMIT \
    MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES";
/// These have Mooncake's prefix, but other programs read them: Midnight Commander and MinIO's
/// client the first five, and LMCache and SGLang the rest.
const OTHERS_VARIABLES: &str = "MC_CONFIG_DIR MC_HOST_ MC_SID MC_SKIN MC_TMPDIR MC_TE_DEVICE \
    MC_TE_PROTOCOL MC_USE_NVLINK_IPC";

/// Whether Mooncake has a flag of this name, which has no effect here.
pub(crate) fn is_unused_flag(name: &str) -> bool {
    lists(FLAGS, name)
}

/// The names of Mooncake's variables that are set, and have no effect here.
pub(crate) fn variables() -> Vec<String> {
    let is_unused = |name: &String| {
        PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            && !lists(USED_VARIABLES, name)
            && !lists(OTHERS_VARIABLES, name)
    };
    let set = env::vars_os().filter(|(_, value)| !value.is_empty());
    let mut names: Vec<_> =
        set.filter_map(|(name, _)| name.into_string().ok()).filter(is_unused).collect();
    names.sort_unstable();
    names
}

/// Warns of `flags` and of the unused variables, once in a process.
pub(crate) fn warn(flags: &[String]) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let names: Vec<_> =
            flags.iter().map(|name| format!("--{name}")).chain(variables()).collect();
        if !names.is_empty() {
            log::warn!("{}", describe(&names));
        }
    });
}

pub(crate) fn describe(names: &[String]) -> String {
    let names = crate::text::plain(&names.join(", "));
    format!("these settings of Mooncake's have no effect in kvferry, and can be removed: {names}")
}

fn lists(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|it| it == name || it.ends_with('_') && name.starts_with(it))
}
