//! Where an NPU is, which links lead from it to another, and what HIXL calls its end of each.

use super::sys::*;
use crate::{Ascend, OLD, check, sys::*};
use kvferry_hal::{Binding, Error, ErrorKind, Path, Result};
use kvferry_os::process::boot_id;
use serde::{Deserialize, Serialize};
use std::{ffi::CStr, fs, net::IpAddr, os::unix::fs::MetadataExt};

/// The driver's file with the address of each NPU's RoCE port.
const ADDRESSES_PATH: &str = "/etc/hccn.conf";
/// On an A2 host, HCCS joins the NPUs in groups of this many.
const HCCS_GROUP_LEN: u32 = 8;

/// A kind of link between NPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Link {
    /// Within a host or a super pod, and only from device memory to device memory.
    Hccs,
    /// Through each NPU's own network port.
    Roce,
}

/// What a peer must know of an NPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Npu {
    /// The host's boot id.
    pub(super) boot_id: String,
    /// The process's pid namespace, unless it has device IPC off.
    pub(super) pid_namespace: Option<u64>,
    pub(super) physical_id: u32,
    /// On A3: the id of its super pod, and its own id in there.
    pub(super) super_pod: Option<(u32, u32)>,
    /// Of its RoCE port.
    pub(super) address: Option<IpAddr>,
}

impl Link {
    pub(super) fn path(self) -> Path {
        match self {
            Self::Hccs => Path::Hccs,
            Self::Roce => Path::NpuRoce,
        }
    }
}

impl Npu {
    /// The NPU that this thread is bound to.
    pub(super) fn find(Ascend { acl, .. }: &Ascend, at: &Binding, uses_ipc: bool) -> Result<Self> {
        let (ask_id, mut id) = (acl.aclrtGetPhyDevIdByLogicDevId.ok_or(OLD)?, 0);
        // SAFETY: the call writes only `id`. Despite its name, it takes the index that ACL gave us.
        check(unsafe { ask_id(at.device.cast_signed(), &mut id) }, "the NPU has no physical id")?;
        let attribute = |attribute| -> Result<u32> {
            let (ask, mut value) = (acl.aclrtGetDeviceInfo.ok_or(OLD)?, 0);
            // SAFETY: the call writes only `value`.
            check(unsafe { ask(at.device, attribute, &mut value) }, "aclrtGetDeviceInfo failed")?;
            value.try_into().map_err(|_| unsupported("the NPU's super pod has no valid id"))
        };
        // SAFETY: the call takes nothing, and gives null or a text that is never freed.
        let model =
            unsafe { acl.aclrtGetSocName.ok_or(OLD)?().as_ref().map(|it| CStr::from_ptr(it)) };
        let super_pod = match model.unwrap_or_default().to_string_lossy() {
            a2 if a2.starts_with("Ascend910B") => None,
            a3 if a3.starts_with("Ascend910_93") => Some((
                attribute(ACL_DEV_ATTR_SUPER_POD_ID)?,
                attribute(ACL_DEV_ATTR_SUPER_POD_DEVICE_ID)?,
            )),
            other => return Err(unsupported(format!("{other:?} is no NPU of A2 or A3"))),
        };
        let addresses = fs::read(ADDRESSES_PATH).unwrap_or_default();
        let pid_namespace = fs::metadata("/proc/self/ns/pid").ok().filter(|_| uses_ipc);
        Ok(Self {
            boot_id: boot_id().map_err(|e| Error::os(ErrorKind::Unsupported, "no boot id", e))?,
            pid_namespace: pid_namespace.map(|it| it.ino()),
            physical_id: id.cast_unsigned(),
            super_pod,
            address: address_in(&String::from_utf8_lossy(&addresses), id.cast_unsigned()),
        })
    }

    /// Whether `link` leads from this NPU to `other`. No link leads from an NPU to itself.
    pub(super) fn is_linked(&self, link: Link, other: &Self) -> bool {
        let is_same_host = self.boot_id == other.boot_id;
        if is_same_host && self.physical_id == other.physical_id {
            return false;
        }
        match (link, self.super_pod.zip(other.super_pod)) {
            (Link::Roce, _) => true,
            (Link::Hccs, Some((ours, theirs))) => ours.0 == theirs.0,
            (Link::Hccs, None) => {
                is_same_host
                    && self.physical_id / HCCS_GROUP_LEN == other.physical_id / HCCS_GROUP_LEN
            }
        }
    }

    /// Whether both processes have IPC on, on one host and in one pid namespace.
    pub(super) fn may_share_memory_with(&self, other: &Self) -> bool {
        self.pid_namespace.is_some()
            && (&self.boot_id, self.pid_namespace) == (&other.boot_id, other.pid_namespace)
    }

    /// Its end of `link`, as HIXL's own engine describes that.
    pub(super) fn endpoint(&self, link: Link) -> Result<EndpointDesc> {
        let (protocol, address_type, bytes) = match (link, self.address) {
            (Link::Hccs, _) => {
                (COMM_PROTOCOL_HCCS, COMM_ADDR_TYPE_ID, self.physical_id.to_ne_bytes().to_vec())
            }
            (_, Some(IpAddr::V4(ip))) => {
                (COMM_PROTOCOL_ROCE, COMM_ADDR_TYPE_IP_V4, ip.octets().into())
            }
            (_, Some(IpAddr::V6(ip))) => {
                (COMM_PROTOCOL_ROCE, COMM_ADDR_TYPE_IP_V6, ip.octets().into())
            }
            (_, None) => {
                let cause = format!("{ADDRESSES_PATH} has no address_{}", self.physical_id);
                return Err(unsupported(cause).with_hint("a container needs the host's file"));
            }
        };
        let mut address = [0; _];
        address[..bytes.len()].copy_from_slice(&bytes);
        let no_super_pod = (0, if link == Link::Hccs { u32::MAX } else { 0 });
        let (super_pod_id, super_device_id) = self.super_pod.unwrap_or(no_super_pod);
        Ok(EndpointDesc {
            protocol,
            address_type,
            address,
            location_type: ENDPOINT_LOC_TYPE_DEVICE,
            physical_id: self.physical_id,
            super_device_id,
            server_index: 0,
            super_pod_id,
            reserved: [0; _],
        })
    }
}

pub(super) fn unsupported(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, cause)
}

/// The address that the text of `hccn.conf` gives an NPU. IPv4 comes first.
fn address_in(text: &str, physical_id: u32) -> Option<IpAddr> {
    let value_of = |prefix: &str| {
        let wanted = format!("{prefix}address_{physical_id}");
        text.trim_start_matches('\u{feff}').lines().find_map(|line| {
            let (key, value) = line.split('#').next()?.split_once('=')?;
            (key.trim() == wanted).then(|| value.trim().parse().ok())?
        })
    };
    value_of("").or_else(|| value_of("IPv6"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_is_read_as_people_type_it() {
        for text in [
            "address_1=10.0.0.2",
            "address_10=10.0.0.9\nnetmask_1=255.0.0.0\naddress_1=10.0.0.2\n",
            "\u{feff}address_1 = 10.0.0.2\r\n",
            "#address_1=10.0.0.9\n\n\taddress_1=10.0.0.2 # port 1\n",
            "IPv6address_1=fd00::2\naddress_1=10.0.0.2",
        ] {
            assert_eq!(address_in(text, 1), Some([10, 0, 0, 2].into()), "{text:?}");
        }
        assert_eq!(address_in("IPv6address_1=fd00::2", 1), "fd00::2".parse().ok());
        assert_eq!(address_in("address_1=\naddress_11=10.0.0.2", 1), None);
    }

    #[test]
    fn hccs_stays_within_a_group_or_a_super_pod() {
        let npu = |host: &str, physical_id, super_pod: Option<u32>| Npu {
            boot_id: host.into(),
            pid_namespace: None,
            physical_id,
            super_pod: super_pod.map(|id| (id, physical_id)),
            address: None,
        };
        let links = |one: Npu, other| [Link::Hccs, Link::Roce].map(|it| one.is_linked(it, &other));
        assert_eq!(links(npu("a", 0, None), npu("a", 7, None)), [true, true]);
        assert_eq!(links(npu("a", 0, None), npu("a", 8, None)), [false, true]);
        assert_eq!(links(npu("a", 0, None), npu("b", 1, None)), [false, true]);
        assert_eq!(links(npu("a", 0, Some(5)), npu("b", 0, Some(5))), [true, true]);
        assert_eq!(links(npu("a", 0, Some(5)), npu("b", 0, Some(6))), [false, true]);
        assert_eq!(links(npu("a", 0, Some(5)), npu("a", 0, Some(5))), [false, false]);
    }
}
