//! The pool inside an actix-web service, over real sockets.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc;
use std::thread;

use actix::System;
use actix_web::web::{self, Data};
use actix_web::{App, HttpResponse, HttpServer};
use actix_workpool::Pool;

use crate::support::*;

/// Serves `account`'s charges from eight HTTP workers, until the test ends.
fn serve(pool: &Pool, account: Account) -> SocketAddr {
    let pool = Data::new(pool.clone());
    let charge = move |pool: Data<Pool>| async move {
        match pool.send(account.charge(1)).await {
            Ok(receipt) => HttpResponse::Ok().body(receipt.to_string()),
            Err(error) => HttpResponse::ServiceUnavailable().body(error.code()),
        }
    };
    let (bound, address) = mpsc::channel();
    thread::spawn(move || {
        let app = move || App::new().app_data(pool.clone()).route("/", web::post().to(charge));
        let server = HttpServer::new(app).workers(8).h1_allow_half_closed(false).disable_signals();
        let server = server.bind("127.0.0.1:0").unwrap();
        bound.send(server.addrs()[0]).unwrap();
        System::new().block_on(async { server.run().await })
    });
    address.recv().unwrap()
}

fn post(address: SocketAddr) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(b"POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").unwrap();
    stream
}

fn response(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn eight_http_workers_share_two_pool_workers_and_one_bound() {
    let (pool, account) = (start(Pool::builder().workers(2).queue_capacity(14)), Account::gated());
    let address = serve(&pool, account);
    let accepted: Vec<_> = (0..16).map(|_| post(address)).collect();
    account.gate().entered.wait_for(2);
    until(|| stats(&pool).submitted == 16);

    let refused = response(post(address));
    assert!(refused.starts_with("HTTP/1.1 503") && refused.ends_with("queue_full"), "{refused}");
    assert_eq!((stats(&pool).running, account.runs()), (2, 2));
    account.gate().open();
    assert!(accepted.into_iter().all(|stream| response(stream).starts_with("HTTP/1.1 200")));
}

#[test]
fn a_waiting_job_whose_client_disconnects_never_runs() {
    let (pool, account) = (start(one_worker()), Account::open());
    let gate = Gate::holding(&pool, 1);
    let client = post(serve(&pool, account));
    until(|| stats(&pool).waiting == 1);
    drop(client);
    until(|| stats(&pool).waiting == 0);
    gate.open();
    assert_eq!((drained(&pool).failures["cancelled"], account.runs()), (1, 0));
}
