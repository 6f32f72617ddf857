//! The settings of RDMA.

#![cfg_attr(not(feature = "rdma"), allow(dead_code, reason = "such a build only checks them"))]

use super::Environment;
use kvferry_core::size::ByteSize;
use kvferry_hal::{Error, Result};
use std::{collections::BTreeMap, fs::File, io::Read, ops::RangeInclusive, str::FromStr};

const MATRIX_LEN_MAX: u64 = 1 << 20;

/// For each location, the preferred NICs and the others.
type Matrix = BTreeMap<String, [Vec<String>; 2]>;

#[derive(Clone)]
pub(crate) struct RdmaSettings {
    /// The NICs, if the caller names none.
    pub(crate) devices: String,
    /// The same for an engine that a store starts, in place of `devices`.
    pub(crate) store_devices: String,
    /// The priority matrix as JSON. If it is empty, the file at `matrix_path` has it.
    pub(crate) matrix: String,
    pub(crate) matrix_path: Option<String>,
    pub(crate) port: Option<u8>,
    pub(crate) gid_index: Option<u8>,
    pub(crate) mtu: Option<u32>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
    pub(crate) retry_count: Option<u8>,
    pub(crate) region_len_max: Option<u64>,
    /// How many queue pairs a rail has.
    pub(crate) pair_count: Option<u8>,
    pub(crate) partition_index: Option<u16>,
    pub(crate) has_relaxed_ordering: Option<bool>,
    /// Whether it is an error to do without RDMA.
    pub(crate) is_forced: bool,
}

impl RdmaSettings {
    pub(super) fn read(env: Environment<'_>) -> Result<Self> {
        let byte = |name| env.get(name, "a number from 0 to 255", |text| or_unset(text, 0..=255));
        let byte = |name| byte(name).map(Option::flatten);
        let parse_mtu =
            |text: &str| number(text, 256..=4096u32).filter(|mtu| mtu.is_power_of_two());
        let parse_len =
            |text: &str| text.parse().ok().map(|ByteSize(len)| len).filter(|&len| len >= 1 << 20);
        Ok(Self {
            devices: env.text("MC_TE_FILTERS").unwrap_or_default(),
            store_devices: env.text("MC_MS_FILTERS").unwrap_or_default(),
            matrix: String::new(),
            matrix_path: env.text("MC_CUSTOM_TOPO_JSON"),
            port: env.get("MC_IB_PORT", "a number from 1 to 255", |text| number(text, 1..=255))?,
            // `NCCL_IB_GID_INDEX` is another program's variable, so a bad value is no
            // reason to fail.
            gid_index: byte("MC_GID_INDEX")?.or(byte("NCCL_IB_GID_INDEX").ok().flatten()),
            mtu: env.get("MC_MTU", "256, 512, 1024, 2048 or 4096", parse_mtu)?,
            traffic_class: byte("MC_IB_TC")?,
            service_level: env
                .get("MC_IB_SL", "a number from 0 to 15", |text| or_unset(text, 0..=15))?
                .flatten(),
            retry_count: env
                .get("KVFERRY_RDMA_RETRIES", "a number from 0 to 7", |text| number(text, 0..=7))?,
            region_len_max: env.get("MC_MAX_MR_SIZE", "a size of 1 MiB or more", parse_len)?,
            pair_count: env
                .get("MC_NUM_QP_PER_EP", "a number from 1 to 255", |text| number(text, 1..=255))?,
            partition_index: env
                .get("MC_PKEY_INDEX", "a number from 0 to 65535", |text| or_unset(text, 0..=65535))?
                .flatten(),
            // To Mooncake, 2 means the same as 1.
            has_relaxed_ordering: env
                .get("MC_IB_PCI_RELAXED_ORDERING", "0, 1 or 2", |text| or_unset(text, 0..=2))?
                .flatten()
                .map(|mode| mode > 0),
            is_forced: env.is_set("MC_FORCE_HCA"),
        })
    }

    /// The NICs of `devices`, which is the caller's list, or else those of the environment.
    pub(crate) fn named_nics(&self, devices: &str) -> Vec<String> {
        Some(nic_names(devices))
            .filter(|given| !given.is_empty())
            .unwrap_or_else(|| nic_names(&self.devices))
    }

    pub(crate) fn load_matrix(&self) -> Result<Option<Matrix>> {
        let unusable = |path, cause| {
            Error::invalid(format!(
                "MC_CUSTOM_TOPO_JSON names {path:?}, which is unusable: {cause}"
            ))
        };
        let malformed = |cause| Error::invalid(format!("the priority matrix is unusable: {cause}"));
        match (self.matrix.as_str(), &self.matrix_path) {
            ("", None) => Ok(None),
            ("", Some(path)) => read_matrix(path).map(Some).map_err(|cause| unusable(path, cause)),
            (text, _) => parse_matrix(text).map(Some).map_err(malformed),
        }
    }
}

/// The names in a list of devices, less the numbers, which are NPUs' indexes.
pub fn nic_names(list: &str) -> Vec<String> {
    names(list).into_iter().filter(|name| name.parse::<u32>().is_err()).collect()
}

pub(super) fn npu_index(list: &str) -> Option<u32> {
    names(list).iter().find_map(|name| name.parse().ok())
}

fn names(list: &str) -> Vec<String> {
    let names = list.split(|it: char| ",;'\"".contains(it) || it.is_whitespace());
    names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

fn read_matrix(path: &str) -> Result<Matrix, Box<dyn std::error::Error>> {
    let mut text = String::new();
    File::open(path)?.take(MATRIX_LEN_MAX + 1).read_to_string(&mut text)?;
    parse_matrix(&text)
}

fn parse_matrix(text: &str) -> Result<Matrix, Box<dyn std::error::Error>> {
    if text.len() as u64 > MATRIX_LEN_MAX {
        return Err("it is longer than 1 MiB".into());
    }
    let form = r#"write it as {"cpu:0": [["preferred NIC"], ["other NIC"]]}"#;
    let json = text.trim_start_matches('\u{feff}').as_bytes();
    #[cfg(feature = "rdma")]
    let json = json_comments::StripComments::new(json);
    let rows = serde_json::from_reader(json);
    Ok(rows.map_err(|error| format!("{error}; {form}"))?)
}

fn number<T: FromStr + PartialOrd>(text: &str, range: RangeInclusive<T>) -> Option<T> {
    text.parse().ok().filter(|number| range.contains(number))
}

/// As `number`, but -1 is what deployments write for the default.
fn or_unset<T: FromStr + PartialOrd>(text: &str, range: RangeInclusive<T>) -> Option<Option<T>> {
    if text == "-1" { Some(None) } else { number(text, range).map(Some) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_list_is_read_as_people_type_it() {
        for list in ["a,b", " a , b,\n", "a b", "a;b", "\"a,b\"", "'a', 'b'", "\"a\",\"b\""] {
            assert_eq!(names(list), ["a", "b"], "{list:?}");
        }
        assert!(names(" , ").is_empty());
        assert_eq!((nic_names(" 3,a"), npu_index(" 3,a")), (vec!["a".into()], Some(3)));
    }
}
