//! Whether a folder can be a holder's disk.

use super::report::{Level, Report};
use indicatif::{HumanBytes, HumanCount};
use kvferry_store::internal::{FolderReport, inspect_folder};
use std::path::Path;

/// With less room than this, a disk is hardly worth having.
const AVAILABLE_LEN_MIN: u64 = 1 << 30;

pub(super) fn check(report: &mut Report, folder: &Path) {
    let FolderReport { pairs, available_len, has_direct_io } = match inspect_folder(folder) {
        Ok(found) => found,
        Err(error) => return report.add("disk", Level::Failure, error),
    };
    let room = format!("{folder:?} has room for {} more", HumanBytes(available_len));
    if available_len < AVAILABLE_LEN_MIN && pairs.is_empty() {
        let remedy = "a tenth of its file system stays free unless the disk is given a size";
        report.add("disk", Level::Warning, format!("{room}; {remedy}"));
    } else {
        report.add("disk", Level::Ok, room);
    }
    if !has_direct_io {
        let text = "its file system has no direct I/O, so objects pass through the page cache";
        report.add("disk", Level::Note, text);
    }
    for (path, master, count) in pairs {
        let text =
            format!("{path:?} lists {} objects of the pool at {master:?}", HumanCount(count));
        report.add("disk", Level::Note, text);
    }
}
