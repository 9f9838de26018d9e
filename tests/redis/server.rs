//! A redis-server on a free loopback port. The benchmark uses it too.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, thread};

use actix_workpool::{Builder, Pool, Redis};
use redis::FromRedisValue;

pub const ALWAYS_SYNCED: [&str; 4] = ["--appendonly", "yes", "--appendfsync", "always"];

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Removed when it is dropped.
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("workpool-redis-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let path = env::temp_dir().join(name);
        fs::create_dir_all(&path).unwrap();
        Folder(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

/// Killed when it is dropped.
pub struct Running(pub Child);

impl Running {
    /// `None` if the program ends before it prints `line`.
    pub fn until_it_says(command: &mut Command, line: &str) -> Option<Running> {
        let child = command.stdout(Stdio::piped()).spawn();
        let mut running =
            Running(child.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program())));
        let mut lines = BufReader::new(running.0.stdout.take().unwrap()).lines().map_while(Result::ok);
        lines.find(|said| said.contains(line))?;
        thread::spawn(|| lines.count());
        Some(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        self.0.wait().unwrap();
    }
}

pub struct Server {
    pub port: u16,
    running: Option<Running>,
    arguments: Vec<String>,
    pub folder: Folder,
}

impl Server {
    pub fn start() -> Self {
        Server::with(&[])
    }

    pub fn with(arguments: &[&str]) -> Self {
        let arguments = arguments.iter().map(|&argument| argument.to_owned()).collect();
        let mut server = Server { port: 0, running: None, arguments, folder: Folder::new() };
        // Another test may take the port first.
        for _ in 0..5 {
            server.port = free_port();
            server.running = server.spawn();
            if server.running.is_some() {
                return server;
            }
        }
        panic!("redis-server did not start");
    }

    fn spawn(&self) -> Option<Running> {
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &self.port.to_string()]).args(&self.arguments);
        Running::until_it_says(command.current_dir(&self.folder.0), "Ready to accept connections")
    }

    pub fn kill(&mut self) {
        self.running = None;
    }

    pub fn restart(&mut self) {
        self.kill();
        self.running = Some(self.spawn().expect("redis-server did not restart"));
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn redis(&self) -> Redis {
        Redis::new(self.url())
    }

    pub fn join(&self, builder: Builder) -> Pool {
        builder.redis(self.redis()).start().wait().unwrap()
    }

    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut connection).unwrap()
    }
}
