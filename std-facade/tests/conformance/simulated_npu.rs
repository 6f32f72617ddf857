//! The NPUs of `tests/simulator`.

use kvferry::{
    LocalAddr, Span,
    conformance::{Allocation, Allocator},
    hal::VolatileSlice,
};
use libloading::Library;
use std::{env, ffi::c_void, fs, path::Path, process::Command, ptr};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/simulator");

pub(crate) struct Npu {
    acl: Library,
    index: i32,
    /// Whether its allocations have huge pages.
    is_huge: bool,
}

/// Runs `test` in another process, on a simulated host. Gives false if this is that process.
pub(crate) fn rerun_unless_simulated(test: &str) -> bool {
    if env::var_os("SIM_HOST").is_some() {
        return false;
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("simulator");
    fs::create_dir_all(&folder).unwrap();
    let (acl, log) = (folder.join("libascendcl.so"), folder.join("violations"));
    let compile = |name: &str, inputs: &[&str]| {
        let mut cc = Command::new("cc");
        cc.current_dir(SOURCES).args(["-shared", "-fPIC", "-o"]).arg(folder.join(name));
        assert!(cc.arg(format!("-Wl,-soname,{name}")).args(inputs).status().unwrap().success());
    };
    compile("libascendcl.so", &["acl.c", "device.c", "streams.c"]);
    compile("libcann_hixl.so", &["hixl.c", acl.to_str().unwrap()]);
    fs::write(&log, "").unwrap();
    let mut rerun = Command::new(format!("{SOURCES}/on-host"));
    rerun.arg("0").arg(env::current_exe().unwrap()).arg(test);
    assert!(
        rerun
            .env("LD_LIBRARY_PATH", &folder)
            .env("SIM_VIOLATIONS", &log)
            .status()
            .unwrap()
            .success()
    );
    // The suite never frees its memory.
    assert_eq!(fs::read_to_string(log).unwrap().replace("leaked device memory\n", ""), "");
    true
}

impl Npu {
    pub(crate) fn new(index: i32, is_huge: bool) -> Self {
        // SAFETY: the simulator asks nothing of its loader, and `aclInit` takes a text.
        unsafe {
            let acl = Library::new("libascendcl.so").unwrap();
            acl.get::<extern "C" fn(*const u8) -> i32>("aclInit").unwrap()(c"".as_ptr().cast());
            Self { acl, index, is_huge }
        }
    }
}

// SAFETY: no allocation is freed, and no reference to one is made.
unsafe impl Allocator for Npu {
    fn allocate(&self, bytes: &[u8]) -> Allocation {
        type Allocate = extern "C" fn(&mut *mut c_void, usize, u32) -> i32;
        type FindBytes = extern "C" fn(*mut c_void) -> *mut c_void;
        let (mut start, policy) = (ptr::null_mut(), if self.is_huge { 0 } else { 2 });
        // SAFETY: the types are the simulator's, which keeps the bytes where it says.
        let view = unsafe {
            assert_eq!(
                self.acl.get::<extern "C" fn(i32) -> i32>("aclrtSetDevice").unwrap()(self.index),
                0
            );
            // One byte more keeps the next allocation from being adjacent.
            assert_eq!(
                self.acl.get::<Allocate>("aclrtMalloc").unwrap()(
                    &mut start,
                    bytes.len() + 1,
                    policy
                ),
                0
            );
            let place = self.acl.get::<FindBytes>("sim_bytes_at").unwrap()(start);
            VolatileSlice::new(Span::new(LocalAddr::of(place).0, bytes.len() as u64))
        };
        view.copy_from(bytes);
        Allocation { start: LocalAddr::of(start).0, view }
    }
}
