"""Plants one bug at a time in a copy of the store, and reports how many seeds find it.

With arguments, it plants only the bugs whose names contain one of them.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "target" / "planted"

# Each is a file of store/src, a text in it, and what takes its place.
BUGS = {
    "a holder revokes no fencing token": (
        "client/holder.rs",
        "self.memory.revoke(token_index);",
        "",
    ),
    "a holder does not wait for a frozen writer": (
        "client/holder.rs",
        "self.memory.is_fenced(token_index..token_index + 1)",
        "token_index < FENCING_TOKEN_COUNT",
    ),
    "a replica index applies no drop": (
        "client/replica_index.rs",
        "self.by_offset.remove(&offset)",
        "None",
    ),
    "a put writes over what a replica index lists": (
        "master/state/replication.rs",
        "self.logs[id].has_pending_drops()",
        "self.pool[id].used == 0",
    ),
    "a removal does not wait for holders": (
        "master/state/replication.rs",
        "log.has_pending_drop_of(&hashes)",
        "log.has_pending_drops() && hashes.is_empty()",
    ),
    "a removal does not wait for inventories": (
        "master/recovery.rs",
        "!members.is_open() && self.inventories.is_empty()",
        "true",
    ),
    "a holder believes that it has always stayed in contact": (
        "client/replica_index.rs",
        "SILENCE_MAX - SILENCE_MAX / 32",
        "Duration::MAX",
    ),
    "a returning replica index is not checked": (
        "master/state/membership.rs",
        "is_removed || self.load_entry",
        "self.load_entry",
    ),
    "the removal log is not saved": (
        "master/persistence.rs",
        "tail: log.tail().into()",
        "tail: Vec::new()",
    ),
    "the member list counts for nothing": (
        "master/state/membership.rs",
        "self.members.contains(previous.member)",
        "false",
    ),
    "a holder ignores its backlog": (
        "client/holder.rs",
        "records_in(&grant.backlog)",
        "records_in(&[])",
    ),
    "a pinned put does not wait for its holders": (
        "master/state/put.rs",
        "options.is_hard_pinned || options.replaces",
        "options.replaces",
    ),
    "a drain copies nothing": (
        "master/state/copy.rs",
        "self.objects.segments_of(&self.pool, object).iter().any(stays)",
        "true",
    ),
    "a slow transfer is not renewed": (
        "master/state.rs",
        "self.operations.renew(connection, self.now)",
        "{}",
    ),
    "a leader outstays its lease": ("master.rs", "term.end <= now", "false"),
    "a failed copy counts as a replica": (
        "master/state/copy.rs",
        ".filter(|it| !failed.contains(it))",
        "",
    ),
    "a put commits a failed write": (
        "client/put.rs",
        "positions(&failures).collect()",
        "Vec::new()",
    ),
    "a load writes over what a replica index lists": (
        "master/state/disk_jobs.rs",
        "Barrier::Write(Vec::new())",
        "Barrier::None",
    ),
    "a disk's index is not synced": ("disk/index.rs", "files.index().sync()?;", ""),
    "a disk's data is not synced": ("disk/index.rs", "files.data().sync()?;", ""),
    "a disk's checksums are not compared": (
        "master/state/disk_jobs.rs",
        "checksum == Some(self.pool.zones(segment).checksum(source)?)",
        "checksum.is_some()",
    ),
    "a gap in an inventory leaks": ("master/recovery.rs", "self.allocated.extend(gap);", ""),
    "a replica index forgets soft pins": (
        "client/replica_index.rs",
        "entry.soft_pin.saturating_sub(now - stored.applied_at)",
        "Duration::ZERO",
    ),
}


def failing_seed_count() -> int:
    command = ["cargo", "test", "--locked", "-p", "kvferry-simulation", "promises"]
    done = subprocess.run(command, cwd=COPY, capture_output=True, text=True)
    failure = re.search(r"^(\d+) seeds fail", done.stdout, re.MULTILINE)
    if done.returncode and not failure:
        sys.exit(done.stdout + done.stderr)
    return int(failure[1]) if failure else 0


def main() -> None:
    os.environ["RUST_BACKTRACE"] = "0"
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns("target", ".*"), dirs_exist_ok=True)
    missed = []
    for name, (file, right, wrong) in BUGS.items():
        if not any(word in name for word in sys.argv[1:] or [""]):
            continue
        path = COPY / "store" / "src" / file
        source = path.read_text()
        if source.count(right) != 1:
            sys.exit(f"{file} must have {right!r} exactly once")
        path.write_text(source.replace(right, wrong))
        count = failing_seed_count()
        path.write_text(source)
        print(f"{count:5} seeds find that {name}", flush=True)
        missed += [] if count else [name]
    sys.exit(f"no seed finds that {', or that '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
