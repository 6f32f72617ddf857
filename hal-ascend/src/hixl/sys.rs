//! The part of HIXL's C interface that we use, as of CANN 9.1. No package has its header, so the
//! test below pins the layout that the header has.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

pub(super) type HixlStatus = u32;
pub(super) type Handle = *mut c_void;

pub(super) const HIXL_SUCCESS: HixlStatus = 0;
pub(super) const COMM_PROTOCOL_HCCS: i32 = 0;
pub(super) const COMM_PROTOCOL_ROCE: i32 = 1;
pub(super) const COMM_ADDR_TYPE_IP_V4: i32 = 0;
pub(super) const COMM_ADDR_TYPE_IP_V6: i32 = 1;
pub(super) const COMM_ADDR_TYPE_ID: i32 = 2;
pub(super) const ENDPOINT_LOC_TYPE_DEVICE: i32 = 0;
// ACL numbers these two the other way round.
pub(super) const COMM_MEM_TYPE_DEVICE: i32 = 0;
pub(super) const COMM_MEM_TYPE_HOST: i32 = 1;

/// The header's nested structs and unions are flattened.
#[repr(C)]
pub(super) struct EndpointDesc {
    pub(super) protocol: i32,
    pub(super) address_type: i32,
    pub(super) address: [u8; 36],
    pub(super) location_type: i32,
    pub(super) physical_id: u32,
    pub(super) super_device_id: u32,
    pub(super) server_index: u32,
    pub(super) super_pod_id: u32,
    pub(super) reserved: [u8; 96],
}

/// The configuration of a server and that of a client have this one layout.
#[repr(C)]
pub(super) struct HixlConfig {
    pub(super) global_resource_config: *const c_char,
    pub(super) reserved: [u8; 120],
}

#[repr(C)]
pub(super) struct HixlServerDesc {
    pub(super) endpoint_list: *const EndpointDesc,
    pub(super) server_ip: *const c_char,
    pub(super) server_port: u32,
    pub(super) endpoint_list_num: u32,
    pub(super) reserved: [u8; 104],
}

#[repr(C)]
pub(super) struct HixlClientDesc {
    pub(super) local_endpoint: *const EndpointDesc,
    pub(super) remote_endpoint: *const EndpointDesc,
    pub(super) server_ip: *const c_char,
    pub(super) server_port: u32,
    pub(super) tc: u8,
    pub(super) sl: u8,
    pub(super) reserved: [u8; 98],
}

#[repr(C)]
pub(super) struct HixlOneSideOpDesc {
    pub(super) remote_buf: *mut c_void,
    pub(super) local_buf: *mut c_void,
    pub(super) len: u64,
}

#[repr(C)]
pub(super) struct CommMem {
    pub(super) r#type: i32,
    pub(super) addr: *mut c_void,
    pub(super) size: u64,
}

// CANN 9.0 has another layout, and lacks the two synchronous calls, so it is never taken for this.
kvferry_hal::library! {
    Hixl {
        HixlCSServerCreate(*const HixlServerDesc, *const HixlConfig, *mut Handle) -> HixlStatus;
        HixlCSServerRegMem(Handle, *const c_char, *const CommMem, *mut Handle) -> HixlStatus;
        HixlCSServerListen(Handle, u32) -> HixlStatus;
        HixlCSServerDestroy(Handle) -> HixlStatus;
        HixlCSClientCreate(*const HixlClientDesc, *const HixlConfig, *mut Handle) -> HixlStatus;
        HixlCSClientRegMem(Handle, *const c_char, *const CommMem, *mut Handle) -> HixlStatus;
        HixlCSClientConnect(Handle, u32) -> HixlStatus;
        HixlCSClientGetRemoteMem(
            Handle, *mut *mut CommMem, *mut *mut *mut c_char, *mut u32, u32
        ) -> HixlStatus;
        HixlCSClientBatchPutSync(Handle, u32, *const HixlOneSideOpDesc, u32) -> HixlStatus;
        HixlCSClientBatchGetSync(Handle, u32, *const HixlOneSideOpDesc, u32) -> HixlStatus;
        HixlCSClientDestroy(Handle) -> HixlStatus;
    }
    optional {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::mem::offset_of;

    /// The struct's size, and then the offsets of its fields.
    macro_rules! layout {
        ($name:ty: $($field:ident)*) => { [size_of::<$name>(), $(offset_of!($name, $field)),*] };
    }

    #[test]
    fn layout_is_that_of_cann_9_1() {
        assert_eq!(
            layout!(EndpointDesc: protocol address_type address location_type physical_id
                super_device_id server_index super_pod_id),
            [160, 0, 4, 8, 44, 48, 52, 56, 60]
        );
        assert_eq!(align_of::<EndpointDesc>(), 4);
        assert_eq!(layout!(HixlConfig: global_resource_config), [128, 0]);
        assert_eq!(
            layout!(HixlServerDesc: endpoint_list server_ip server_port endpoint_list_num),
            [128, 0, 8, 16, 20]
        );
        assert_eq!(
            layout!(HixlClientDesc: local_endpoint remote_endpoint server_ip server_port tc sl),
            [128, 0, 8, 16, 24, 28, 29]
        );
        assert_eq!(layout!(HixlOneSideOpDesc: remote_buf local_buf len), [24, 0, 8, 16]);
        assert_eq!(layout!(CommMem: r#type addr size), [24, 0, 8, 16]);
    }
}
