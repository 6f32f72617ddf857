//! Which of the machine's NICs to use.

use crate::{Matrix, Settings, machine::SYSFS, nic};
use kvferry_core::rdma::NIC_COUNT_MAX;
use kvferry_hal::{Fault, FaultKind};
use std::{path::Path, sync::Arc};

/// Some open NICs, and the memory that each suits.
pub struct Selection {
    pub(crate) nics: Vec<Arc<nic::Nic>>,
    pub(crate) matrix: Matrix,
    /// The NICs that are not among them, each with the reason, and whether it was asked for.
    pub left_out: Vec<(String, Fault, bool)>,
}

impl Selection {
    /// Takes the NICs that `names` and `matrix` both allow, even if their links are down for now.
    /// With neither, it takes those whose links are up. Fails only if libibverbs does not load.
    pub fn open(
        settings: Settings,
        names: &[String],
        matrix: Option<Matrix>,
    ) -> Result<Self, Fault> {
        let mut asked: Vec<_> = match &matrix {
            Some(matrix) if names.is_empty() => matrix.names().cloned().collect(),
            _ => names.to_vec(),
        };
        asked.sort();
        asked.dedup();
        let is_asked = |name: &str| asked.iter().any(|it| it == name);
        let in_matrix =
            |name: &str| matrix.as_ref().is_none_or(|it| it.names().any(|it| it == name));
        let mut all = nic::open_all(settings, |name| {
            in_matrix(name) && (asked.is_empty() || is_asked(name))
        })?;
        let unknown: Vec<_> =
            asked.iter().filter(|&name| all.iter().all(|it| it.0 != *name)).collect();
        let absent = Fault::new(FaultKind::Unsupported, "there is no such device");
        all.extend(unknown.into_iter().map(|name| (name.clone(), Err(absent))));
        all.sort_by(|a, b| a.0.cmp(&b.0));

        let (mut nics, mut left_out) = (Vec::new(), Vec::new());
        for (name, nic) in all {
            let nic = nic.and_then(|nic| match nic.port(None) {
                _ if nics.len() == NIC_COUNT_MAX => {
                    Err(Fault::new(FaultKind::Exhausted, "32 NICs are the most"))
                }
                Err(fault) if !(is_asked(&name) && fault == nic::LINK_DOWN) => Err(fault),
                _ => Ok(nic),
            });
            match nic {
                Ok(nic) => nics.push(Arc::new(nic)),
                Err(fault) => left_out.push((name.clone(), fault, is_asked(&name))),
            }
        }
        let names: Vec<_> = nics.iter().map(|nic| nic.name.as_str()).collect();
        let mut matrix = matrix.unwrap_or_else(|| Matrix::survey(Path::new(SYSFS), &names));
        matrix.keep_only(&names);
        Ok(Self { nics, matrix, left_out })
    }

    /// Whether it has no NIC.
    pub fn is_empty(&self) -> bool {
        self.nics.is_empty()
    }

    /// The name of each NIC, and its port as it is now.
    pub fn ports(&self) -> impl Iterator<Item = (String, Result<nic::Port, Fault>)> {
        self.nics.iter().map(|nic| (nic.name.clone(), nic.port(None)))
    }

    /// The one that was given or else found, less the NICs that are left out.
    pub fn matrix(&self) -> &Matrix {
        &self.matrix
    }
}
