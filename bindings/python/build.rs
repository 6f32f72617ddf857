//! Makes the two programs in the package's folder executable. maturin's sdist drops that bit, and
//! a wheel that is built from it would otherwise lack it too.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
};

fn main() -> io::Result<()> {
    for name in ["mooncake_client", "mooncake_master"] {
        let path = format!("python/kvferry/compat/mooncake/{name}");
        println!("cargo::rerun-if-changed={path}");
        if fs::metadata(&path)?.permissions().mode() & 0o100 == 0 {
            fs::set_permissions(&path, Permissions::from_mode(0o755))?;
        }
    }
    Ok(())
}
