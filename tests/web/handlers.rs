//! The pool in a service's own handlers.

use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError, web};
use actix_workpool::web::{OrInternal, RefuseWhenFull};
use actix_workpool::{Error, Overflow, Pool, RateLimit, Submit, job_fn};

use crate::server::*;
use crate::support::*;

/// Serves `account`'s charges from eight HTTP workers.
fn serve(pool: &Pool, account: Account) -> Server {
    let pool = pool.clone();
    Server::on(0, 8, move |routes| {
        let pool = pool.clone();
        let charge = move |cents: web::Path<i32>| {
            let reply = pool.send(account.charge(*cents));
            async { actix_web::Result::<String>::Ok(reply.await.or_internal()?.to_string()) }
        };
        routes.route("/{cents}", web::post().to(charge));
    })
}

#[test]
fn eight_http_workers_share_two_pool_workers_and_one_bound() {
    let (pool, account) = (start(Pool::builder().workers(2).queue_capacity(14)), Account::gated());
    let server = serve(&pool, account);
    let accepted: Vec<_> = (0..16).map(|_| server.begin_post("/1", &[], "")).collect();
    account.gate().entered.wait_for(2);
    until(|| stats(&pool).submitted == 16);

    let refused = server.post("/1", &[], "");
    assert_eq!((refused.problem().as_str(), &refused.json()["started"]), ("503 queue_full", &false.into()));
    assert!((1..=60).contains(&refused.header("retry-after").unwrap().parse::<u8>().unwrap()));
    assert_eq!((stats(&pool).running, account.runs()), (2, 2));
    account.gate().open();
    assert!(accepted.into_iter().all(|stream| status_of(stream) == 200));
}

#[test]
fn a_waiting_job_whose_client_disconnects_never_runs() {
    let (pool, account) = (start(one_worker()), Account::open());
    let (gate, server) = (Gate::holding(&pool, 1), serve(&pool, account));
    let client = server.begin_post("/1", &[], "");
    until(|| stats(&pool).waiting == 1);
    drop(client);
    until(|| stats(&pool).waiting == 0);
    gate.open();
    assert_eq!((drained(&pool).failures["cancelled"], account.runs()), (1, 0));
}

#[test]
fn a_panic_and_an_adapted_error_are_500_without_their_text() {
    let pool = start(one_worker());
    let server = serve(&pool, Account::open());
    for (path, problem) in [("/-1", "500 panicked"), ("/0", "500 failed")] {
        let answer = server.post(path, &[], "");
        assert_eq!(answer.problem(), problem);
        assert!(!answer.text().contains("charge"), "{}", answer.text());
    }
    pool.close(PATIENCE).wait();
    let closed = server.post("/1", &[], "");
    assert_eq!((closed.problem().as_str(), closed.header("retry-after")), ("503 closed", Some("1")));
}

#[test]
fn each_error_has_its_status() {
    let retry_after = Duration::from_secs(7);
    let expected: [(Error, u16, Option<&str>); 6] = [
        (Error::QueueFull { retry_after }, 503, Some("7")),
        (Error::Evicted { retry_after }, 503, Some("7")),
        (Error::Unavailable { cause: "the password is wrong".into() }, 503, Some("5")),
        (Error::Timeout { started: true }, 504, None),
        (Error::KeyReused, 422, None),
        (Error::WorkerLost { cause: "signal 9".into() }, 500, None),
    ];
    let errors = expected.clone().map(|(error, ..)| error);
    let server = Server::start(move |routes| {
        let errors = errors.clone();
        routes.route(
            "/{index}",
            web::get().to(move |index: web::Path<usize>| std::future::ready(Err::<String, _>(errors[*index].clone()))),
        );
    });
    for (index, (error, status, retry_after)) in expected.into_iter().enumerate() {
        let answer = server.get(&format!("/{index}"));
        assert_eq!(
            (answer.problem(), answer.header("retry-after")),
            (format!("{status} {}", error.code()), retry_after)
        );
        assert!(!answer.text().contains("password"));
    }
}

#[test]
fn a_jobs_own_response_is_kept() {
    #[derive(Debug, thiserror::Error)]
    #[error("a teapot")]
    struct Teapot;
    impl ResponseError for Teapot {
        fn error_response(&self) -> HttpResponse {
            HttpResponse::build(StatusCode::IM_A_TEAPOT).insert_header(("x-brew", "no")).body("short and stout")
        }
    }
    let pool = web::Data::new(start(one_worker()));
    let server = Server::start(move |routes| {
        let brew = async |pool: web::Data<Pool>| {
            actix_web::Result::<String>::Ok(pool.submit(job_fn(|_, _| Err(Teapot)))?.await?)
        };
        routes.app_data(pool.clone()).route("/", web::get().to(brew));
    });
    let answer = server.get("/");
    assert_eq!((answer.status, answer.header("x-brew"), answer.text().as_str()), (418, Some("no"), "short and stout"));
}

#[test]
fn retry_after_follows_the_rate_at_which_the_queue_drains() {
    let retry_after =
        |pool: &Pool| match std::iter::repeat_with(|| pool.submit(Log::default().job(0))).find_map(Result::err) {
            Some(actix_workpool::Refused { error: Error::QueueFull { retry_after }, .. }) => retry_after.as_secs(),
            other => panic!("{other:?}"),
        };
    let limited = start(one_worker().queue_capacity(3).rate_limit(RateLimit::new(1, Duration::from_secs(10))));
    limited.run(|| ()).wait().unwrap();
    assert_eq!(retry_after(&limited), 30);
    limited.pause();
    assert_eq!(retry_after(&limited), 60);
    limited.shutdown().wait();

    let slow = start(one_worker().queue_capacity(1000));
    slow.run(|| std::thread::sleep(SOON)).wait().unwrap();
    let gate = Gate::holding(&slow, 1);
    assert!(retry_after(&slow) >= 20);
    gate.open();
}

#[test]
fn a_full_pool_refuses_before_the_body_is_sent() {
    for (overflow, status) in [(Overflow::Reject, 503), (Overflow::Wait, 200), (Overflow::DropOldest, 200)] {
        let pool = start(one_worker().queue_capacity(1).queue_bytes(1000).overflow(overflow));
        let refusing = RefuseWhenFull::new(&pool);
        let server = Server::start(move |routes| {
            _ = routes.service(web::resource("/").wrap(refusing.clone()).post(HttpResponse::Ok))
        });
        let huge = || status_of(server.begin_post("/", &[("content-length", "1000000000")], ""));
        let gate = Gate::holding(&pool, 1);
        assert_eq!(huge(), 200);
        let _waiting = pool.submit(Submit::new(Log::default().job(0)));
        assert_eq!((huge(), stats(&pool).refused), (status, u64::from(status == 503)));
        gate.open();
    }
}
