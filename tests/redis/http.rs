//! The middleware, the job endpoint and the monitor, on two replicas.

use actix_web::web;
use actix_workpool::prometheus::Registry;
use actix_workpool::web::{Access, Idempotency, JobEndpoint, KeyScope, Monitor, metrics};
use actix_workpool::{Pool, Submit};

use crate::http_server::{self, JSON};
use crate::replicas::*;
use crate::server::Server;
use crate::support::*;

const KEY: (&str, &str) = ("idempotency-key", "order-7");
const ASYNC: (&str, &str) = ("prefer", "respond-async");

fn serve(pool: &Pool, account: Account) -> http_server::Server {
    let pool = pool.clone();
    http_server::Server::start(move |routes| {
        let order = move |body: String| async move {
            web::block(move || account.gate().pass()).await.map(|()| format!("{body} {}", account.runs()))
        };
        routes
            .service(web::resource("/orders").wrap(Idempotency::new(&pool, KeyScope::shared())).post(order))
            .service(JobEndpoint::new(&pool, KeyScope::shared()).at("/jobs"))
            .service(Monitor::new(&pool, Access::public()).at("/pool"));
    })
}

#[test]
fn a_request_is_run_once_whichever_replica_gets_its_repeat() {
    let (mut redis, account) = (Server::start(), Account::gated());
    let [first, second] = [(); 2].map(|()| serve(&redis.join(replica()), account));
    let running = first.begin_post("/orders", &[KEY, ("content-length", "3")], "tea");
    account.gate().entered.wait_for(1);
    assert_eq!(
        [second.post("/orders", &[KEY], "tea").status, second.post("/orders", &[KEY], "ale").status],
        [409, 422]
    );
    account.gate().open();
    assert_eq!(http_server::status_of(running), 200);
    let repeat = second.post("/orders", &[KEY], "tea");
    assert_eq!((&*repeat.ok(), repeat.is_replay()), ("tea 1", true));

    redis.kill();
    assert_eq!(second.post("/orders", &[("idempotency-key", "new")], "tea").problem(), "503 unavailable");
    assert_eq!(second.post("/orders", &[], "tea").ok(), "tea 2");
}

#[test]
fn an_asynchronous_job_is_durable_and_any_replica_answers_for_it() {
    let (redis, account) = (Server::start(), Account::open());
    let [gone, pool] = [(); 2].map(|()| paused(replica(), redis.redis()));
    let (first, second) = (serve(&gone, account), serve(&pool, account));
    let post = |server: &http_server::Server, headers: &[_], body| {
        let answer = server.post("/jobs/act", &[&[JSON, ASYNC], headers].concat(), body);
        assert_eq!(answer.status, 202, "{}", answer.text());
        answer.header("location").unwrap().to_owned()
    };
    let bodies = [r#"{"Give": 7}"#, r#"{"SucceedAt": 2}"#, r#"{"Give": 8}"#];
    let [gives, fails, cancelled] =
        [post(&first, &[KEY], bodies[0]), post(&first, &[], bodies[1]), post(&first, &[], bodies[2])];
    assert_eq!(first.post("/jobs/act", &[JSON, ASYNC], r#"{"Give": "x"}"#).status, 400);
    gone.shutdown().wait();

    assert_eq!(
        (post(&second, &[KEY], bodies[0]), second.get(&gives).status, shared(&pool).ready),
        (gives.clone(), 202, 3)
    );
    assert!(second.ask("DELETE", &cancelled, &[], "").status < 300);
    pool.resume();
    until(|| second.get(&fails).status != 202);
    assert_eq!((&*second.get(&gives).ok(), second.get(&gives).header("content-type")), ("7", Some(JSON.1)));
    assert_eq!(second.get(&fails).problem(), second.post("/jobs/act", &[JSON], bodies[1]).problem());
    assert_eq!(
        (&second.get(&cancelled).json()["code"], second.get("/jobs/results/none").status),
        (&"cancelled".into(), 404)
    );
}

#[test]
fn the_monitor_and_the_metrics_show_the_queue_the_replicas_and_the_dead_letters() {
    let (mut redis, registry) = (Server::start(), Registry::new());
    let (pool, _other) =
        (redis.join(replica().name("p").metrics(&registry)), paused(replica().name("p"), redis.redis()));
    assert_eq!(code(store(&pool, Act::Panic).outcome().wait()), "panicked");
    store(&pool, Submit::new(Act::Give(1)).delay(PATIENCE));
    let (monitor, scraped) = (
        serve(&pool, Account::open()),
        http_server::Server::start(move |routes| _ = routes.route("/", metrics(&registry, Access::public()))),
    );

    let state = &monitor.get("/pool/state").json()["shared"];
    assert_eq!((&state["stats"]["delayed"], &state["dead_letters"][0]["code"]), (&1.into(), &"panicked".into()));
    let has = |name, value| scraped.get("/").ok().contains(&format!("_{name}{{pool=\"p\"}} {value}\n"));
    assert!(
        has("redis_up", 1)
            && has("shared_delayed_jobs", 1)
            && has("shared_dead_letters", 1)
            && has("shared_replicas", 2)
    );
    redis.kill();
    assert!(has("redis_up", 0) && monitor.get("/pool/state").json()["shared"]["outage"].is_string());
}
