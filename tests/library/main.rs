//! The `tailpost` crate as a program would use it. It is a test binary of its own, since it looks at its process.
#![cfg(target_os = "linux")]

mod actors;
#[expect(dead_code, reason = "its `main` is not this one")]
#[path = "../../cli/examples/agent.rs"]
mod example;
mod feed;

use serde_json::json;
use tailpost::{Actor, Api};
use tailpost_testkit::{Machine, World, eventually};

fn operator(machine: &Machine) -> Api {
    tailpost::open(Some(&machine.home)).unwrap().as_operator()
}

fn agent(machine: &Machine, name: &str) -> Api {
    operator(machine)
        .acting_as(Actor::Agent { name: name.parse().unwrap(), workdir: machine.world.path("work") })
}

/// The signals that this process catches or ignores, and its limits.
fn process_settings() -> (Vec<String>, String) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let signals = status.lines().filter(|line| line.starts_with("SigCgt") || line.starts_with("SigIgn"));
    (signals.map(String::from).collect(), std::fs::read_to_string("/proc/self/limits").unwrap())
}

#[test]
fn the_example_sends_claims_and_serves_and_leaves_its_process_alone() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.node("server", |_| {}));
    server.configure(&json!({"agents": {"shout": {}}}));
    let before = process_settings();

    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let (home, greeted) = (server.home.clone(), format!("laptop:{}", laptop.port()).parse().unwrap());
    let program = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(example::run(&home, greeted, async { drop(stopped.await) })).unwrap();
    });
    eventually("the greeting", || laptop.texts() == ["hello"]);
    eventually("the program to listen", || laptop.try_connect(&server).is_some());
    let id = laptop.id(&format!("request send server:{}/shout 'be quiet'", server.port()));
    assert_eq!(laptop.json(&format!("request wait {id}"))["response"]["text"], "BE QUIET!");

    assert_eq!(process_settings(), before);
    drop(stop);
    program.join().unwrap();
}
