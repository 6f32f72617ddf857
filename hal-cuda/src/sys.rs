//! The part of the CUDA driver's binary interface that we use, under its own names.
//! `test_declarations.py` reads this file, and compares each line with the vendor's header.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

pub(crate) type CUdevice = c_int;
pub(crate) type CUdeviceptr = c_ulonglong;
pub(crate) type CUcontext = *mut c_void;
pub(crate) type CUevent = *mut c_void;
pub(crate) type CUarray = *mut c_void;
pub(crate) type CUmemGenericAllocationHandle = c_ulonglong;
pub(crate) type CUstream = *mut c_void;
// Enums grow between releases, so they are numbers here.
pub(crate) type CUresult = i32;
pub(crate) type CUdevice_attribute = u32;
pub(crate) type CUpointer_attribute = u32;
pub(crate) type CUmemRangeHandleType = u32;
pub(crate) type CUmemAllocationHandleType = u32;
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
pub(crate) const CUDA_ERROR_NOT_READY: CUresult = 600;
pub(crate) const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub(crate) const CU_MEMORYTYPE_UNIFIED: u32 = 4;
pub(crate) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: CUdevice_attribute = 75;
pub(crate) const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: CUpointer_attribute = 11;
pub(crate) const CU_POINTER_ATTRIBUTE_RANGE_SIZE: CUpointer_attribute = 12;
pub(crate) const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: CUmemAllocationHandleType = 1;
pub(crate) const CU_MEM_LOCATION_TYPE_DEVICE: u32 = 1;
pub(crate) const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: u32 = 3;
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
#[derive(Default)]
pub(crate) struct CUDA_MEMCPY2D {
    pub(crate) srcXInBytes: usize,
    pub(crate) srcY: usize,
    pub(crate) srcMemoryType: u32,
    pub(crate) srcHost: *const c_void,
    pub(crate) srcDevice: CUdeviceptr,
    pub(crate) srcArray: CUarray,
    pub(crate) srcPitch: usize,
    pub(crate) dstXInBytes: usize,
    pub(crate) dstY: usize,
    pub(crate) dstMemoryType: u32,
    pub(crate) dstHost: *mut c_void,
    pub(crate) dstDevice: CUdeviceptr,
    pub(crate) dstArray: CUarray,
    pub(crate) dstPitch: usize,
    pub(crate) WidthInBytes: usize,
    pub(crate) Height: usize,
}

#[repr(C)]
pub(crate) struct CUmemAccessDesc {
    pub(crate) location: CUmemLocation,
    pub(crate) flags: u32,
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
        cuEventCreate(*mut CUevent, c_uint) -> CUresult;
        cuEventRecord(CUevent, CUstream) -> CUresult;
        cuEventQuery(CUevent) -> CUresult;
        cuEventDestroy_v2(CUevent) -> CUresult;
        cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream) -> CUresult;
        cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream) -> CUresult;
        cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void) -> CUresult;
        cuMemExportToShareableHandle(
            *mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, c_ulonglong
        ) -> CUresult;
        cuMemImportFromShareableHandle(
            *mut CUmemGenericAllocationHandle, *mut c_void, CUmemAllocationHandleType
        ) -> CUresult;
        cuMemRelease(CUmemGenericAllocationHandle) -> CUresult;
        cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, c_ulonglong) -> CUresult;
        cuMemAddressFree(CUdeviceptr, usize) -> CUresult;
        cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, c_ulonglong) -> CUresult;
        cuMemUnmap(CUdeviceptr, usize) -> CUresult;
        cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize) -> CUresult;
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
