//! The part of the CUDA driver's binary interface that we use, under its own names.
//! `test_declarations.py` reads this file, and compares each line with the vendor's header.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

pub(crate) type CUdevice = c_int;
pub(crate) type CUdeviceptr = c_ulonglong;
pub(crate) type CUcontext = *mut c_void;
pub(crate) type CUstream = *mut c_void;
// Enums grow between releases, so they are numbers here.
pub(crate) type CUresult = i32;
pub(crate) type CUdevice_attribute = u32;
pub(crate) type CUpointer_attribute = u32;
pub(crate) type CUmemRangeHandleType = u32;
pub(crate) type CUstreamCaptureMode = u32;

pub(crate) const CUDA_SUCCESS: CUresult = 0;
pub(crate) const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: CUdevice_attribute = 124;
pub(crate) const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: CUpointer_attribute = 2;
pub(crate) const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: CUpointer_attribute = 6;
pub(crate) const CU_POINTER_ATTRIBUTE_IS_MANAGED: CUpointer_attribute = 8;
pub(crate) const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: CUpointer_attribute = 9;
pub(crate) const CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: CUpointer_attribute = 10;
pub(crate) const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: CUmemRangeHandleType = 1;
pub(crate) const CU_STREAM_CAPTURE_MODE_RELAXED: CUstreamCaptureMode = 2;
pub(crate) const CU_MEMORYTYPE_DEVICE: u32 = 2;
pub(crate) const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: u32 = 1;
pub(crate) const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
pub(crate) const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub(crate) const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

#[repr(C)]
#[derive(Default)]
pub(crate) struct CUmemLocation {
    pub(crate) r#type: u32,
    pub(crate) id: c_int,
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct CUmemcpyAttributes {
    pub(crate) srcAccessOrder: u32,
    pub(crate) srcLocHint: CUmemLocation,
    pub(crate) dstLocHint: CUmemLocation,
    pub(crate) flags: c_uint,
}

#[repr(C)]
pub(crate) struct CUipcMemHandle {
    pub(crate) reserved: [u8; 64],
}

// Where a name ends in `_v2`, the bare one is an older interface.
kvferry_hal::library! {
    Driver {
        cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> CUresult;
        cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice) -> CUresult;
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
        cuDevicePrimaryCtxRelease_v2(CUdevice) -> CUresult;
        cuCtxSetCurrent(CUcontext) -> CUresult;
        cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode) -> CUresult;
        cuPointerGetAttributes(
            c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr
        ) -> CUresult;
        cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr) -> CUresult;
        cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr) -> CUresult;
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> CUresult;
        cuMemFreeHost(*mut c_void) -> CUresult;
        cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> CUresult;
        cuMemHostUnregister(*mut c_void) -> CUresult;
        cuStreamCreate(*mut CUstream, c_uint) -> CUresult;
        cuStreamSynchronize(CUstream) -> CUresult;
        cuStreamDestroy_v2(CUstream) -> CUresult;
        cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream) -> CUresult;
        cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr) -> CUresult;
        cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint) -> CUresult;
        cuIpcCloseMemHandle(CUdeviceptr) -> CUresult;
    }
    optional {
        cuMemcpyBatchAsync(
            *mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize,
            *mut CUmemcpyAttributes, *mut usize, usize, *mut usize, CUstream
        ) -> CUresult;
        cuMemGetHandleForAddressRange(
            *mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, c_ulonglong
        ) -> CUresult;
    }
}
