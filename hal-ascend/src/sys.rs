//! The part of ACL's binary interface that we use, under its own names. `test_declarations.py`
//! reads this file, and compares each line with the vendor's headers.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_void};

pub(crate) type aclError = c_int;
pub(crate) type aclrtContext = *mut c_void;
pub(crate) type aclrtStream = *mut c_void;
pub(crate) type aclrtDrvMemHandle = *mut c_void;
// Enums grow between releases, so they are numbers here.
pub(crate) type aclrtMemcpyKind = u32;
pub(crate) type aclrtMemLocationType = u32;
pub(crate) type aclrtMemMallocPolicy = u32;
pub(crate) type aclrtMemHandleType = u32;
pub(crate) type aclrtDevAttr = u32;
pub(crate) type aclmdlRICaptureMode = u32;

pub(crate) const ACL_SUCCESS: aclError = 0;
pub(crate) const ACL_ERROR_RT_STREAM_SYNC_TIMEOUT: aclError = 507_046;
pub(crate) const ACL_MEMCPY_HOST_TO_DEVICE: aclrtMemcpyKind = 1;
pub(crate) const ACL_MEMCPY_DEVICE_TO_HOST: aclrtMemcpyKind = 2;
pub(crate) const ACL_MEMCPY_DEVICE_TO_DEVICE: aclrtMemcpyKind = 3;
pub(crate) const ACL_MEM_LOCATION_TYPE_HOST: aclrtMemLocationType = 0;
pub(crate) const ACL_MEM_LOCATION_TYPE_DEVICE: aclrtMemLocationType = 1;
pub(crate) const ACL_MODEL_RI_CAPTURE_MODE_RELAXED: aclmdlRICaptureMode = 2;
pub(crate) const ACL_MEM_MALLOC_HUGE_ONLY: aclrtMemMallocPolicy = 1;
pub(crate) const ACL_MEM_HANDLE_TYPE_NONE: aclrtMemHandleType = 0;
pub(crate) const ACL_DEV_ATTR_SUPER_POD_DEVICE_ID: aclrtDevAttr = 403;
pub(crate) const ACL_DEV_ATTR_SUPER_POD_ID: aclrtDevAttr = 405;
pub(crate) const ACL_RT_VMM_EXPORT_FLAG_DEFAULT: u64 = 0;
pub(crate) const ACL_HOST_REG_PINNED: u32 = 0x1000_0000;
pub(crate) const ACL_RT_IPC_MEM_EXPORT_FLAG_DEFAULT: u64 = 0;
pub(crate) const ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct aclrtMemLocation {
    pub(crate) id: u32,
    pub(crate) r#type: aclrtMemLocationType,
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct aclrtPtrAttributes {
    pub(crate) location: aclrtMemLocation,
    pub(crate) pageSize: u32,
    pub(crate) rsv: [u32; 4],
}

#[repr(C)]
pub(crate) struct aclrtMemcpyBatchAttr {
    pub(crate) dstLoc: aclrtMemLocation,
    pub(crate) srcLoc: aclrtMemLocation,
    pub(crate) rsv: [u8; 16],
}

kvferry_hal::library! {
    Acl {
        aclInit(*const c_char) -> aclError;
        aclrtGetDevice(*mut i32) -> aclError;
        aclrtSetDevice(i32) -> aclError;
        aclrtGetCurrentContext(*mut aclrtContext) -> aclError;
        aclrtSetCurrentContext(aclrtContext) -> aclError;
        aclrtPointerGetAttributes(*const c_void, *mut aclrtPtrAttributes) -> aclError;
        aclrtMalloc(*mut *mut c_void, usize, aclrtMemMallocPolicy) -> aclError;
        aclrtFree(*mut c_void) -> aclError;
        aclrtMallocHost(*mut *mut c_void, usize) -> aclError;
        aclrtFreeHost(*mut c_void) -> aclError;
        aclrtMemcpy(*mut c_void, usize, *const c_void, usize, aclrtMemcpyKind) -> aclError;
        aclrtMemcpyAsync(
            *mut c_void, usize, *const c_void, usize, aclrtMemcpyKind, aclrtStream
        ) -> aclError;
        aclrtCreateStream(*mut aclrtStream) -> aclError;
        aclrtDestroyStream(aclrtStream) -> aclError;
        aclrtStreamAbort(aclrtStream) -> aclError;
        aclrtSynchronizeStreamWithTimeout(aclrtStream, i32) -> aclError;
    }
    optional {
        aclmdlRICaptureThreadExchangeMode(*mut aclmdlRICaptureMode) -> aclError;
        aclrtHostRegisterV2(*mut c_void, u64, u32) -> aclError;
        aclrtHostUnregister(*mut c_void) -> aclError;
        aclrtMemGetAddressRange(*mut c_void, *mut *mut c_void, *mut usize) -> aclError;
        aclrtMemcpyBatch(
            *mut *mut c_void, *mut usize, *mut *mut c_void, *mut usize, usize,
            *mut aclrtMemcpyBatchAttr, *mut usize, usize, *mut usize
        ) -> aclError;
        aclrtDeviceGetBareTgid(*mut i32) -> aclError;
        aclrtIpcMemGetExportKey(*mut c_void, usize, *mut c_char, usize, u64) -> aclError;
        aclrtIpcMemSetImportPid(*const c_char, *mut i32, usize) -> aclError;
        aclrtIpcMemImportByKey(*mut *mut c_void, *const c_char, u64) -> aclError;
        aclrtIpcMemClose(*const c_char) -> aclError;
        aclrtMemRetainAllocationHandle(*mut c_void, *mut aclrtDrvMemHandle) -> aclError;
        aclrtFreePhysical(aclrtDrvMemHandle) -> aclError;
        aclrtMemExportToShareableHandle(
            aclrtDrvMemHandle, aclrtMemHandleType, u64, *mut u64
        ) -> aclError;
        aclrtMemSetPidToShareableHandle(u64, *mut i32, usize) -> aclError;
        aclrtMemImportFromShareableHandle(u64, i32, *mut aclrtDrvMemHandle) -> aclError;
        aclrtReserveMemAddress(*mut *mut c_void, usize, usize, *mut c_void, u64) -> aclError;
        aclrtReleaseMemAddress(*mut c_void) -> aclError;
        aclrtMapMem(*mut c_void, usize, usize, aclrtDrvMemHandle, u64) -> aclError;
        aclrtUnmapMem(*mut c_void) -> aclError;
        aclrtGetSocName() -> *const c_char;
        aclrtGetPhyDevIdByLogicDevId(i32, *mut i32) -> aclError;
        aclrtGetDeviceInfo(u32, aclrtDevAttr, *mut i64) -> aclError;
    }
}
