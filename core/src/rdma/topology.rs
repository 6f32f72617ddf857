//! Which NICs are near some memory.

use super::Affinity;

/// Where a device sits in its machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciLocation<'a> {
    /// Its NUMA node, if it has one.
    pub node: Option<u32>,
    /// The way to it from its PCIe root, such as `pci0000:00/0000:00:01.0/0000:01:00.0`.
    pub path: &'a str,
}

impl PciLocation<'_> {
    /// Another node counts for more than any number of hops.
    fn distance(self, other: PciLocation<'_>) -> (bool, usize) {
        let (ours, theirs) = (self.path.split('/'), other.path.split('/'));
        let shared = ours.clone().zip(theirs.clone()).take_while(|(a, b)| a == b).count();
        (self.node != other.node, ours.count() + theirs.count() - 2 * shared)
    }
}

/// For the host memory of a NUMA node: the NICs of that node.
pub fn near_node(node: u32, nics: &[PciLocation<'_>]) -> Affinity {
    divide(nics, |nic| nic.node == Some(node))
}

/// For a GPU's memory: the NICs that are the fewest PCIe hops away.
pub fn near_device(device: PciLocation<'_>, nics: &[PciLocation<'_>]) -> Affinity {
    let least = nics.iter().map(|&nic| device.distance(nic)).min();
    divide(nics, |nic| Some(device.distance(nic)) == least)
}

fn divide(nics: &[PciLocation<'_>], is_near: impl Fn(PciLocation<'_>) -> bool) -> Affinity {
    let those = |near| (0..nics.len()).filter(|&at| is_near(nics[at]) == near).collect();
    Affinity { preferred: those(true), others: those(false) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use alloc::{format, string::String, vec::Vec};

    /// The paths of 8 GPUs or 8 NICs, of which `per_switch` share a PCIe switch.
    fn paths(kind: &str, per_switch: usize) -> Vec<String> {
        (0..8).map(|at| format!("root{}/switch{}/{kind}{at}", at / 4, at / per_switch)).collect()
    }

    fn pci_locations(paths: &[String]) -> Vec<PciLocation<'_>> {
        (0..).zip(paths).map(|(at, path)| PciLocation { node: Some(at / 4), path }).collect()
    }

    fn preferred(affinity: Affinity) -> Vec<usize> {
        affinity.preferred.iter().collect()
    }

    #[test]
    fn gpu_prefers_the_nics_of_its_switch() {
        for per_switch in [1, 2, 4] {
            let (gpus, nics) = (paths("gpu", per_switch), paths("nic", per_switch));
            for (at, gpu) in pci_locations(&gpus).into_iter().enumerate() {
                let affinity = near_device(gpu, &pci_locations(&nics));
                let first = at / per_switch * per_switch;
                assert_eq!(preferred(affinity), (first..first + per_switch).collect::<Vec<_>>());
                assert_eq!(affinity.others.len(), 8 - per_switch);
            }
        }
    }

    #[test]
    fn gpu_without_a_nic_on_its_switch_stays_on_its_node() {
        let gpu = PciLocation { node: Some(1), path: "root2/switch9/gpu" };
        let mut nics = paths("nic", 1);
        nics[0] = "root0/nic0".into();
        assert_eq!(preferred(near_device(gpu, &pci_locations(&nics))), [4, 5, 6, 7]);
    }

    #[test]
    fn host_memory_prefers_its_node() {
        let nics = paths("nic", 1);
        assert_eq!(preferred(near_node(1, &pci_locations(&nics))), [4, 5, 6, 7]);
        let without = near_node(2, &pci_locations(&nics));
        assert_eq!((without.preferred.len(), without.others.len()), (0, 8));
    }

    #[test]
    fn distance_counts_the_hops_up_and_down() {
        let pci_location = |path| PciLocation { node: None, path };
        assert_eq!(pci_location("root/a/b").distance(pci_location("root/c/d/e")), (false, 5));
    }
}
