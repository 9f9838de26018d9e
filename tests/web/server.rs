//! A server on a free port, and a client for it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc;
use std::thread;

use actix::System;
use actix_web::dev::ServerHandle;
use actix_web::web::ServiceConfig;
use actix_web::{App, HttpServer};
use serde_json::Value;
use ureq::http::{HeaderMap, Request};

use crate::support::PATIENCE;

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub const JSON: (&str, &str) = ("content-type", "application/json");

/// It stops when it is dropped.
pub struct Server {
    pub address: SocketAddr,
    handle: ServerHandle,
}

impl Server {
    pub fn start(routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static) -> Server {
        Server::on(0, 2, routes)
    }

    pub fn on(port: u16, http_workers: usize, routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static) -> Server {
        let (started, server) = mpsc::channel();
        thread::spawn(move || {
            System::new().block_on(async {
                let server = HttpServer::new(move || App::new().configure(routes.clone())).workers(http_workers);
                let server = server.h1_allow_half_closed(false).disable_signals().bind(("127.0.0.1", port)).unwrap();
                let (address, running) = (server.addrs()[0], server.run());
                started.send(Server { address, handle: running.handle() }).unwrap();
                running.await
            })
        });
        server.recv().unwrap()
    }

    pub fn ask(&self, method: &str, path: &str, headers: Headers, body: impl AsRef<[u8]>) -> Answer {
        ask(method, &format!("http://{}{path}", self.address), headers, body.as_ref())
    }

    pub fn get(&self, path: &str) -> Answer {
        self.ask("GET", path, &[], "")
    }

    pub fn post(&self, path: &str, headers: Headers, body: impl AsRef<[u8]>) -> Answer {
        self.ask("POST", path, headers, body)
    }

    /// Sends a POST's head and then `rest` as it is, without waiting for an answer.
    pub fn begin_post(&self, path: &str, headers: Headers, rest: &str) -> TcpStream {
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
            .write_all(
                format!("POST {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n{headers}\r\n{rest}").as_bytes(),
            )
            .unwrap();
        stream
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        futures_lite::future::block_on(self.handle.stop(false));
    }
}

pub fn status_of(mut stream: TcpStream) -> u16 {
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}

pub fn ask(method: &str, url: &str, headers: Headers, body: &[u8]) -> Answer {
    let config = ureq::config::Config::builder().http_status_as_error(false).proxy(None).timeout_global(Some(PATIENCE));
    let request = headers
        .iter()
        .fold(Request::builder().method(method).uri(url), |request, &(name, value)| request.header(name, value));
    let agent = config.build().new_agent();
    let response =
        if method == "POST" { agent.run(request.body(body).unwrap()) } else { agent.run(request.body(()).unwrap()) };
    let (head, mut body) = response.unwrap().into_parts();
    Answer { status: head.status.as_u16(), headers: head.headers, body: body.with_config().read_to_vec().unwrap() }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("{} {}", self.status, self.text()))
    }

    /// The body of a 200.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.status, 200, "{}", self.text());
        self.text()
    }

    /// The status and the code of a problem body, such as "503 queue_full".
    #[track_caller]
    pub fn problem(&self) -> String {
        let body = self.json();
        assert_eq!(
            (self.header("content-type"), &body["status"]),
            (Some("application/problem+json"), &self.status.into())
        );
        format!("{} {}", self.status, body["code"].as_str().unwrap())
    }

    pub fn is_replay(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }
}
