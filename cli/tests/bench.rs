//! `kvferry bench`, run as users run it.

use kvferry::{Config, Engine};
use serde_json::Value;
use std::{
    io::{BufRead, BufReader},
    process::{Command, Output, Stdio},
};

fn bench(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
    command.arg("bench").args(arguments);
    command
}

fn failure_of(arguments: &[&str]) -> String {
    let Output { status, stderr, .. } = bench(arguments).output().unwrap();
    assert!(!status.success());
    String::from_utf8(stderr).unwrap()
}

#[test]
fn it_starts_its_own_peer_and_prints_each_path() {
    let all = ["tcp", "cross-memory", "shared-memory", "two-thread memcpy"];
    for (same_host, paths, row_count) in [("1", &all[..], 19), ("0", &all[..1], 6)] {
        let output =
            bench(&["--seconds", "0"]).env("KVFERRY_SAME_HOST", same_host).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let table = String::from_utf8(output.stdout).unwrap();
        assert_eq!(table.lines().filter(|line| all.contains(line)).collect::<Vec<_>>(), paths);
        assert_eq!(table.matches("GB/s").count(), row_count);
    }
}

#[test]
fn it_serves_and_connects_in_json() {
    let mut server = bench(&["--serve", "127.0.0.1", "--json", "--until-eof"]);
    let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let name = &serde_json::from_str::<Value>(&line).unwrap()["name"];
    let mut client = bench(&["--connect", name.as_str().unwrap(), "--seconds", "0", "--json"]);
    let report: Value = serde_json::from_slice(&client.output().unwrap().stdout).unwrap();
    assert_eq!(report["peer"], *name);
    assert_eq!(report["rows"][5]["bytes_per_call"], 128 << 20);
    assert!(server.wait().unwrap().success());
}

#[test]
fn it_writes_nothing_to_another_kind_of_engine() {
    let engine = Engine::start(Config::new("127.0.0.1").unwrap()).unwrap();
    let _cache = engine.allocate(1 << 20).unwrap();
    assert!(failure_of(&["--connect", engine.name()]).contains("not a ready"));
    assert_eq!(engine.stats().bytes_written_by_peers, 0);
}

#[test]
fn mistakes_are_named() {
    assert!(failure_of(&["--connect", "127.0.0.1:1"]).contains("no engine at 127.0.0.1:1"));
    assert!(failure_of(&["--seconds=-1"]).contains("negative"));
}
