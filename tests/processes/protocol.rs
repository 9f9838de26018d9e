//! The protocol as its page specifies it, spoken by programs that are not this crate.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::{env, thread};

use actix_workpool::wire::{Codec, JobRegistry};
use actix_workpool::{Error, Job, JobContext, Listen, Pool, Processes, Submit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::jobs::*;
use crate::support::*;

crate::tests![
    the_pages_bytes_are_what_it_says_they_are,
    the_pages_worker_conversation_is_what_a_pool_has,
    the_pages_client_conversation_is_what_a_pool_has,
    a_worker_may_speak_json_and_is_killed_for_nonsense;
    needing python: the_python_worker_runs_jobs
];

pub fn python(script: &str) -> Command {
    let mut command = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
    command.arg(format!("{}/examples/python/{script}", env!("CARGO_MANIFEST_DIR")));
    command
}

fn read_frame(mut stream: &UnixStream) -> Option<Vec<u8>> {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut frame = vec![0; 6];
    stream.read_exact(&mut frame).ok()?;
    frame.resize(6 + u32::from_le_bytes(frame[2..].try_into().unwrap()) as usize, 0);
    stream.read_exact(&mut frame[6..]).ok().map(|()| frame)
}

pub struct JsonPeer(pub UnixStream);

impl JsonPeer {
    pub fn frame(envelope: &Value) -> Vec<u8> {
        let body = envelope.to_string();
        [&[1, 0], &(body.len() as u32).to_le_bytes()[..], body.as_bytes()].concat()
    }

    pub fn send(&mut self, envelope: Value) {
        self.0.write_all(&JsonPeer::frame(&envelope)).unwrap();
    }

    pub fn receive(&mut self) -> Option<Value> {
        read_frame(&self.0).map(|frame| serde_json::from_slice(&frame[6..]).unwrap())
    }
}

/// Jobs whose code is the worker's, so that only their types are needed here.
macro_rules! foreign_jobs {
    ($($job:ident($value:ty) -> $output:ty;)*) => {$(
        #[derive(Serialize, Deserialize)]
        struct $job($value);

        impl Job for $job {
            type State = ();
            type Output = $output;
            type Error = String;

            fn run(self, _: &mut (), _: &JobContext) -> Result<$output, String> {
                serde_json::from_value(json!(self.0)).map_err(|error| error.to_string())
            }
        }
    )*};
}

foreign_jobs! {
    Echo(Value) -> Value;
    Divide((i32, i32)) -> f64;
    Sleep(Value) -> Value;
}

/// A pool of one worker, and the socket on which the test is to play that worker.
fn pool_of_a_puppet() -> (thread::JoinHandle<Pool>, UnixStream) {
    let path = TempPath::new();
    let listener = UnixListener::bind(&path.0).unwrap();
    // Two `cat`s join the worker's socket to the test's.
    let processes = Processes::command(move || {
        let mut command = Command::new("sh");
        let relay = UnixStream::connect(&path.0).map(OwnedFd::from).map_or(std::process::Stdio::null(), Into::into);
        command.args(["-c", "exec 3<&0; cat <&1 >&3 & exec cat"]).stdout(relay);
        command
    });
    let builder = Pool::builder().workers(1).jobs(JobRegistry::new().register::<Echo>("echo"));
    let starting = thread::spawn(|| builder.start_processes(processes.grace(SOON * 50)).wait().unwrap());
    (starting, listener.accept().unwrap().0)
}

struct Line {
    sender: String,
    envelope: Value,
    bytes: Vec<u8>,
}

/// The frames in the page's example under `heading`.
fn conversation(heading: &str) -> Vec<Line> {
    let section = include_str!("../../docs/protocol.md").split_once(heading).unwrap().1;
    let frame = |text: &str| {
        let (caption, hex) = text.split_once('\n').unwrap();
        let (sender, envelope) = caption.split_once(": ").unwrap();
        let bytes = hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
        Line { sender: sender.to_owned(), envelope: serde_json::from_str(envelope).unwrap(), bytes }
    };
    section.split_once("```text\n").unwrap().1.split_once("```").unwrap().0.split("\n\n").map(frame).collect()
}

fn decode(frame: &[u8]) -> Value {
    assert_eq!(frame[..6], [&[1, 3], &(frame.len() as u32 - 6).to_le_bytes()[..]].concat());
    ciborium::from_reader(&frame[6..]).unwrap()
}

const WORKER: &str = "### A worker's life";
const CLIENT: &str = "### A client's call";

fn the_pages_bytes_are_what_it_says_they_are() {
    let lines: Vec<_> = [WORKER, CLIENT].into_iter().flat_map(conversation).collect();
    lines.iter().for_each(|line| assert_eq!(decode(&line.bytes), line.envelope));
    assert_eq!(lines.len(), 10);
}

/// Sends the other side's bytes, and checks the pool's, apart from what differs in each run.
fn play(mut stream: &UnixStream, lines: &[Line]) {
    for line in lines {
        if line.sender != "pool" {
            stream.write_all(&line.bytes).unwrap();
            continue;
        }
        let mut envelope = decode(&read_frame(stream).unwrap());
        for varying in ["/pid", "/with/origin/0"] {
            envelope
                .pointer_mut(varying)
                .zip(line.envelope.pointer(varying))
                .into_iter()
                .for_each(|(got, shown)| *got = shown.clone());
        }
        assert_eq!(envelope, line.envelope);
    }
}

fn the_pages_worker_conversation_is_what_a_pool_has() {
    let ((starting, stream), lines) = (pool_of_a_puppet(), conversation(WORKER));
    play(&stream, &lines[..3]);
    let pool = starting.join().unwrap();
    let (reply, closing) = (pool.send(Echo("hi".into())), pool.close(PATIENCE));
    play(&stream, &lines[3..]);
    assert_eq!((reply.wait(), closing.wait().workers_left), (Ok("hi".into()), 0));
}

fn the_pages_client_conversation_is_what_a_pool_has() {
    let path = TempPath::new();
    let _pool = start(
        one_worker().jobs(JobRegistry::new().register::<Echo>("echo")).listen(Listen::at(&path.0).token("secret")),
    );
    play(&UnixStream::connect(&path.0).unwrap(), &conversation(CLIENT));
}

fn a_worker_may_speak_json_and_is_killed_for_nonsense() {
    let (starting, stream) = pool_of_a_puppet();
    let mut worker = JsonPeer(stream);
    worker
        .send(json!({"type": "hello", "versions": [1, 2], "codecs": [0], "jobs": ["echo"], "features": ["telepathy"]}));
    assert_eq!(worker.receive().unwrap()["codecs"], json!([0]));
    worker.send(json!({"type": "ready"}));
    let pool = starting.join().unwrap();
    assert_eq!(tree(&pool).workers[0].process.as_ref().unwrap().codec, Codec::Json);

    let mut answer = |mut envelope: Value| {
        let reply = pool.send(Echo(1.into()));
        let id = worker.receive().unwrap()["id"].clone();
        envelope.as_object_mut().unwrap().entry("id").or_insert(id);
        worker.send(envelope);
        reply.wait()
    };
    assert_eq!(answer(json!({"type": "result", "payload": 2})), Ok(2.into()));
    assert_eq!(
        answer(json!({"type": "error", "code": "my_own", "message": "no"})),
        Err(Error::FailedElsewhere { message: "no".into() })
    );
    assert_eq!(code(answer(json!({"type": "error"}))), "bad_output");
    assert!(answer(json!({"type": "result", "id": 99})).unwrap_err().to_string().contains("broke the protocol"));
    pool.shutdown().wait();
}

fn the_python_worker_runs_jobs() {
    let jobs = JobRegistry::new().register::<Echo>("echo").register::<Divide>("divide").register::<Sleep>("sleep");
    let processes = Processes::command(|| python("worker.py")).grace(SOON * 10);
    let pool = Pool::builder().workers(2).jobs(jobs).start_processes(processes).wait().unwrap();
    let value = json!({"é": [1, -2.5, null], "long": "x".repeat(1 << 20)});
    assert_eq!(pool.send(Echo(value.clone())).wait(), Ok(value));
    assert!(
        pool.map_jobs((0..500).map(|n| Divide((n, 2))))
            .wait()
            .unwrap()
            .into_iter()
            .eq((0..500).map(|n| f64::from(n) / 2.0))
    );
    assert!(pool.send(Divide((1, 0))).wait().unwrap_err().to_string().contains("ZeroDivisionError"));
    assert_eq!(code(pool.send(Submit::new(Sleep(json!({"ms": 600_000}))).run_timeout(SOON * 5)).wait()), "timeout");
    assert_eq!(drained(&pool).worker_restarts, 1);
    let workers = pids(&pool);
    assert!(pool.close(PATIENCE).wait().workers_left == 0 && workers.iter().all(|pid| state_of(pid).is_none()));
}
