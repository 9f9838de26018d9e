//! Passwords, TLS, clusters and the format of what is stored.

use std::process::Command;

use actix_workpool::Redis;

use crate::replicas::*;
use crate::server::{Folder, Server, free_port};
use crate::support::*;

fn refusal(redis: Redis) -> String {
    replica().redis(redis).start().wait().unwrap_err().to_string()
}

#[test]
fn a_password_comes_from_the_url_and_is_never_shown() {
    logs();
    let mut server = Server::with(&["--requirepass", "s3cret/right"]);
    let port = server.port;
    let with = |password| Redis::new(format!("redis://:{password}@127.0.0.1:{port}/2"));
    let pool = replica().redis(with("s3cret%2Fright")).start().wait().unwrap();
    assert_eq!(store(&pool, Act::Give(1)).outcome().wait(), Ok(1));

    let mut said = [with("s3cret-wrong"), server.redis(), Redis::new("rdis://:s3cret@host")].map(refusal).join("\n");
    assert_eq!((said.matches("refuses the pool").count(), said.matches("bad URL").count()), (2, 1), "{said}");
    server.kill();
    until(|| logs().contains("Redis cannot be reached"));
    said += &format!("{:?} {:?} {}", with("s3cret"), queue(&pool).stats().wait(), logs());
    assert!(!said.contains("s3cret"), "{said}");
}

#[test]
fn a_pool_without_a_name_shares_nothing_by_accident() {
    let server = Server::start();
    let error = actix_workpool::Pool::builder().redis(server.redis()).start().wait().unwrap_err();
    assert!(error.to_string().contains("to have a name"), "{error}");
}

#[test]
fn a_pool_starts_before_its_redis() {
    let mut server = Server::start();
    server.kill();
    let pool = server.join(replica());
    assert_eq!(code(queue(&pool).submit(Act::Give(1)).wait()), "unavailable");
    server.restart();
    until(|| queue(&pool).stats().wait().is_ok());
    assert_eq!(store(&pool, Act::Give(1)).outcome().wait(), Ok(1));
}

#[test]
fn tls_works_with_a_certificate_that_the_system_trusts_and_with_no_other() {
    serve_if_replica();
    let (folder, port) = (Folder::new(), free_port().to_string());
    let [certificate, key] = ["certificate.pem", "key.pem"].map(|name| folder.0.join(name).display().to_string());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let made = Command::new("openssl").args(request.split(' ')).args(["-out", &certificate, "-keyout", &key]).output();
    assert!(made.unwrap().status.success());
    let server = Server::with(&[
        "--tls-port",
        &port,
        "--tls-cert-file",
        &certificate,
        "--tls-key-file",
        &key,
        "--tls-auth-clients",
        "no",
    ]);

    let url = format!("rediss://127.0.0.1:{port}");
    let distrustful = replica().redis(Redis::new(&url)).start().wait().unwrap();
    let error = queue(&distrustful).stats().wait().unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    let _trusting = Process::with(&url, |command| command.env("SSL_CERT_FILE", &certificate));
    assert_eq!(store(&paused(replica(), server.redis()), Act::Give(1)).outcome().wait(), Ok(1));
}

#[test]
fn any_node_of_a_cluster_leads_to_the_one_with_the_pools_slot() {
    let buses = [(); 2].map(|()| free_port().to_string());
    let [empty, full] = buses.each_ref().map(|bus| Server::with(&["--cluster-enabled", "yes", "--cluster-port", bus]));
    full.ask::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    empty.ask::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {}", full.port, buses[1]));
    until(|| [&empty, &full].iter().all(|node| node.ask::<String>("CLUSTER INFO").contains("cluster_state:ok")));

    for name in ["plain", "}odd{ name}"] {
        let (submitter, _runner) = (paused(replica().name(name), empty.redis()), full.join(replica().name(name)));
        assert_eq!(store(&submitter, Act::Give(1)).outcome().wait(), Ok(1));
    }
}

#[test]
fn data_in_a_later_format_is_left_alone() {
    let server = Server::start();
    server.join(replica().name("p")).shutdown().wait();
    assert_eq!(server.ask::<String>("HGET workpool:{p}:meta format"), "1");
    server.ask::<()>("HSET workpool:{p}:meta format 2");
    let error = replica().name("p").redis(server.redis()).start().wait().unwrap_err();
    assert!(error.to_string().contains("in format 2"), "{error}");
}

#[test]
fn a_full_redis_refuses_new_jobs_and_hands_out_the_rest() {
    let server = Server::start();
    let pool = paused(replica(), server.redis());
    let stored = store(&pool, Act::Give(1));
    server.ask::<()>("CONFIG SET maxmemory 1");
    assert_eq!(code(queue(&pool).submit(Act::Give(2)).wait()), "unavailable");
    pool.resume();
    assert_eq!((stored.outcome().wait(), shared(&pool).keys), (Ok(1), 1));
}

#[test]
fn a_server_that_closes_idle_connections_causes_no_outage() {
    logs();
    let server = Server::with(&["--timeout", "1"]);
    let pool = server.join(replica().name("often-idle"));
    let callers = || {
        std::thread::sleep(SOON);
        let clients: String = server.ask("CLIENT LIST");
        clients.lines().find(|client| client.contains(" cmd=evalsha "))?.split(' ').next().map(str::to_owned)
    };
    let first = callers();
    until(|| callers().is_some_and(|caller| Some(caller) != first));
    assert_eq!(store(&pool, Act::Give(1)).outcome().wait(), Ok(1));
    assert!(!logs().contains("often-idle"), "{}", logs());
}
