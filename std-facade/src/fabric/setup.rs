//! From the settings to open NICs.

use crate::{Config, Error, Result, config::RdmaSettings, diagnosis::Nic, error::from_fault};
use kvferry_hal_rdma::{Matrix, Port, Rdma, Selection, Settings};
use std::{fs::File, io::Read, net::Ipv6Addr};

const MATRIX_LEN_MAX: u64 = 1 << 20;

pub(super) fn start(config: &Config) -> Result<Option<Rdma>> {
    let started = select(config)?.and_then(|selection| {
        let explain = |(name, fault, _): &(_, _, _)| format!("{name:?}: {}", from_fault(*fault));
        if selection.is_empty() {
            let reasons: Vec<_> = selection.left_out.iter().map(explain).collect();
            return Err(if reasons.is_empty() {
                "there is no RDMA device".into()
            } else {
                reasons.join("; ")
            });
        }
        for left_out @ (_, _, is_asked) in &selection.left_out {
            let level = if *is_asked { log::Level::Warn } else { log::Level::Info };
            log::log!(level, "RDMA goes without {}", explain(left_out));
        }
        Rdma::new(selection).map_err(|fault| from_fault(fault).to_string())
    });
    match &started {
        Ok(rdma) => rdma
            .nics()
            .iter()
            .for_each(|(name, it)| log::info!("RDMA uses {name:?}, at {}", it.gid)),
        Err(cause) => log::warn!(
            "rdma is not available, so transfers between hosts use TCP, which is slower: {cause}"
        ),
    }
    Ok(started.ok())
}

/// The priority matrix that an engine with these settings would have, as JSON.
pub fn topology(config: &Config) -> Result<String> {
    let matrix = select(config)?.map(|selection| selection.matrix().clone()).unwrap_or_default();
    serde_json::to_string(&matrix.0).map_err(Error::invalid)
}

/// Every NIC, used or not. The errors are as in `select`.
pub(crate) fn survey(config: &Config) -> Result<std::result::Result<Vec<Nic>, String>> {
    let asked = named_nics(config);
    Ok(select(config)?.map(|selection| {
        let left_out =
            selection.left_out.iter().map(|(name, fault, _)| (name.clone(), Err(*fault)));
        let describe = |(name, port): (String, std::result::Result<Port, _>)| {
            let rows = selection.matrix().0.iter();
            let near = rows.filter(|(_, [preferred, _])| preferred.contains(&name));
            let port = port.map(|Port { address, gid_index, mtu, .. }| {
                format!("GID {gid_index} is {}, MTU {mtu}", Ipv6Addr::from(address.gid.0))
            });
            Nic {
                port: port.map_err(|fault| from_fault(fault).to_string()),
                near: near.map(|(location, _)| location.clone()).collect(),
                is_asked: asked.contains(&name),
                name,
            }
        };
        selection.ports().chain(left_out).map(describe).collect()
    }))
}

/// The outer error is the settings', and the inner one the machine's.
fn select(config: &Config) -> Result<std::result::Result<Selection, String>> {
    let names = named_nics(config);
    let unusable = |path, cause| {
        Error::invalid(format!("MC_CUSTOM_TOPO_JSON names {path:?}, which is unusable: {cause}"))
    };
    let malformed = |cause| Error::invalid(format!("the priority matrix is unusable: {cause}"));
    let matrix = match (config.rdma.matrix.as_str(), &config.rdma.matrix_path) {
        ("", None) => None,
        ("", Some(path)) => Some(read_matrix(path).map_err(|cause| unusable(path, cause))),
        (text, _) => Some(parse_matrix(text).map_err(malformed)),
    };
    Ok(Selection::open(settings(&config.rdma), &names, matrix.transpose()?)
        .map_err(|fault| fault.to_string()))
}

pub(super) fn named_nics(config: &Config) -> Vec<String> {
    let given = Some(names(&config.devices)).filter(|it| !it.is_empty());
    given.unwrap_or_else(|| names(&config.rdma.devices))
}

fn names(list: &str) -> Vec<String> {
    let names = list.split(|it: char| ",;'\"".contains(it) || it.is_whitespace());
    names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

fn read_matrix(path: &str) -> std::result::Result<Matrix, Box<dyn std::error::Error>> {
    let mut text = String::new();
    File::open(path)?.take(MATRIX_LEN_MAX + 1).read_to_string(&mut text)?;
    parse_matrix(&text)
}

fn parse_matrix(text: &str) -> std::result::Result<Matrix, Box<dyn std::error::Error>> {
    if text.len() as u64 > MATRIX_LEN_MAX {
        return Err("it is longer than 1 MiB".into());
    }
    let form = r#"write it as {"cpu:0": [["preferred NIC"], ["other NIC"]]}"#;
    let rows = serde_json::from_str(text.trim_start_matches('\u{feff}'));
    Ok(Matrix(rows.map_err(|error| format!("{error}; {form}"))?))
}

fn settings(given: &RdmaSettings) -> Settings {
    let mut settings = Settings::default();
    settings.port = given.port.unwrap_or(settings.port);
    settings.gid_index = given.gid_index;
    settings.mtu = given.mtu.unwrap_or(settings.mtu);
    settings.traffic_class = given.traffic_class.unwrap_or(settings.traffic_class);
    settings.service_level = given.service_level.unwrap_or(settings.service_level);
    settings.retry_count = given.retry_count.unwrap_or(settings.retry_count);
    settings.region_len_max = given.region_len_max.unwrap_or(settings.region_len_max);
    settings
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
    }
}
