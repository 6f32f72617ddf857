//! AMD's GPUs, which PyTorch also calls `cuda`. Their memory is only recognised, so that it gets an
//! error, and is not copied as if it were the host's.

use kvferry_core::address::{LocalAddr, Span, pointer};
use kvferry_hal::{Binding, Context, CopyKind, DeviceCopy, DeviceMemory, Export, Fault, FaultKind};
use libloading::os::unix::{Library, RTLD_LAZY};
use nix::libc::RTLD_NOLOAD;
use std::{ffi::c_void, ptr, sync::OnceLock, time::Duration};

const UNSUPPORTED: Fault = Fault::new(
    FaultKind::Unsupported,
    "the memory is an AMD GPU's (ROCm), which is not supported; copy it to host memory first",
);
const HSA_STATUS_SUCCESS: u32 = 0;
const HSA_EXT_POINTER_TYPE_UNKNOWN: u32 = 0;
/// Host memory that a GPU has pinned.
const HSA_EXT_POINTER_TYPE_LOCKED: u32 = 2;
const HSA_AGENT_INFO_DEVICE: u32 = 17;
const HSA_DEVICE_TYPE_GPU: u32 = 1;

/// The start of `hsa_amd_pointer_info_t`. The runtime fills in no more than `size` bytes.
#[repr(C)]
#[derive(Default)]
struct PointerInfo {
    size: u32,
    kind: u32,
    _range_and_user_data: [usize; 4],
    owner: u64,
}

kvferry_hal::library! {
    Runtime {
        hsa_amd_pointer_info(*const c_void, *mut c_void, *const c_void, *mut u32, *mut c_void) -> u32;
        hsa_agent_get_info(u64, u32, *mut c_void) -> u32;
    }
    optional {}
}

/// ROCm's runtime.
pub struct Rocm(Runtime);

impl Rocm {
    /// `None` unless the process has loaded the runtime.
    pub fn find() -> Option<&'static Self> {
        static ROCM: OnceLock<Option<Rocm>> = OnceLock::new();
        // SAFETY: with this flag nothing is loaded, so no initialiser runs.
        let library =
            unsafe { Library::open(Some("libhsa-runtime64.so.1"), RTLD_LAZY | RTLD_NOLOAD) };
        let library = library.ok()?;
        ROCM.get_or_init(|| Runtime::find_in(library.into()).map(Self)).as_ref()
    }
}

impl DeviceMemory for Rocm {
    fn name(&self) -> &'static str {
        "rocm"
    }

    fn check_supported(&self) -> Result<(), Fault> {
        Err(UNSUPPORTED)
    }

    /// Which GPU it is makes no difference.
    fn locate(&self, address: u64) -> Option<u32> {
        let size = size_of::<PointerInfo>().try_into().ok()?;
        let (mut info, mut owner_kind) = (PointerInfo { size, ..Default::default() }, 0u32);
        let (Runtime { hsa_amd_pointer_info: find, hsa_agent_get_info: ask }, none) =
            (&self.0, ptr::null_mut());
        // SAFETY: the calls write only `info` and `owner_kind`, and do not follow the address.
        let is_known = unsafe {
            find(pointer(address), (&raw mut info).cast(), ptr::null(), ptr::null_mut(), none)
                == HSA_STATUS_SUCCESS
                && info.kind != HSA_EXT_POINTER_TYPE_UNKNOWN
                && ask(info.owner, HSA_AGENT_INFO_DEVICE, (&raw mut owner_kind).cast())
                    == HSA_STATUS_SUCCESS
        };
        (is_known && owner_kind == HSA_DEVICE_TYPE_GPU && info.kind != HSA_EXT_POINTER_TYPE_LOCKED)
            .then_some(0)
    }

    fn bind(&self, _: Context) -> Result<Binding, Fault> {
        Err(UNSUPPORTED)
    }

    fn unbind(&self, _: Binding) {}

    unsafe fn copy(
        &self,
        _: &mut Binding,
        _: CopyKind,
        _: &[DeviceCopy],
        _: Duration,
    ) -> Result<(), Fault> {
        Err(UNSUPPORTED)
    }

    fn allocate_pinned(&self, _: &Binding, _: u64) -> Result<LocalAddr, Fault> {
        Err(UNSUPPORTED)
    }

    unsafe fn free_pinned(&self, _: &Binding, _: LocalAddr) {}

    unsafe fn pin(&self, _: &Binding, _: Span) -> Result<(), Fault> {
        Err(UNSUPPORTED)
    }

    fn unpin(&self, _: &Binding, _: LocalAddr) {}

    fn export(&self, _: &Binding, _: Span, _: i32) -> Result<Export, Fault> {
        Err(UNSUPPORTED)
    }

    fn import(&self, _: &Binding, _: &Export) -> Result<LocalAddr, Fault> {
        Err(UNSUPPORTED)
    }

    unsafe fn close_import(&self, _: &Binding, _: &Export, _: LocalAddr) {}
}
