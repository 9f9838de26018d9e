//! The monitor's routes, the metrics and the probes.

use std::io::Write;
use std::process::{Command, Stdio};

use actix_workpool::prometheus::Registry;
use actix_workpool::web::{Access, Monitor, liveness, metrics, readiness};
use actix_workpool::{Pool, Submit, WorkerExit};

use crate::server::*;
use crate::support::*;

pub fn serve(monitor: Monitor) -> Server {
    Server::start(move |routes| _ = routes.service(monitor.clone().at("/pool")))
}

const PATHS: [&str; 6] = ["/pool", "/pool/", "/pool/tree", "/pool/stats", "/pool/dump", "/pool/state"];

#[test]
fn every_route_needs_access() {
    let pool = start(one_worker());
    let server = serve(Monitor::new(&pool, Access::token("s3:cret")).controls());
    for (method, path) in PATHS.map(|path| ("GET", path)).into_iter().chain([("POST", "/pool/resume")]) {
        let with = |credentials| server.ask(method, path, &[("authorization", credentials)], "");
        for wrong in ["", "Bearer s3", "Bearer s3:cret2", "Basic czM6Y3JldA==", "s3:cret"] {
            assert!(with(wrong).problem() == "401 unauthorized" && with(wrong).header("www-authenticate").is_some());
        }
        assert!(with("bearer s3:cret").status < 300 && with("Basic YW55OnMzOmNyZXQ=").status < 300);
    }
    let empty = serve(Monitor::new(&pool, Access::token("")));
    assert_eq!(empty.ask("GET", "/pool/", &[("authorization", "Basic YW55Og==")], "").status, 401);
    let guarded = serve(Monitor::new(&pool, Access::guard(|request| request.headers().contains_key("x-admin"))));
    assert_eq!(
        (guarded.get("/pool/tree").status, guarded.ask("GET", "/pool/tree", &[("x-admin", "")], "").status),
        (403, 200)
    );
}

#[test]
fn controls_are_off_unless_enabled_and_closed_to_other_sites() {
    let pool = start(one_worker());
    assert_eq!(serve(Monitor::new(&pool, Access::public())).post("/pool/pause", &[], "").problem(), "403 forbidden");
    let server = serve(Monitor::new(&pool, Access::public()).controls());
    let forged: [Headers; 6] = [
        &[("sec-fetch-site", "cross-site")],
        &[("sec-fetch-site", "same-site")],
        &[("origin", "https://elsewhere.example")],
        &[("origin", "null")],
        &[("origin", "http://127.0.0.1:1")],
        &[("origin", "http://rebound.example"), ("host", "rebound.example"), ("sec-fetch-site", "same-origin")],
    ];
    forged
        .into_iter()
        .for_each(|headers| assert_eq!(server.post("/pool/pause", headers, "").status, 403, "{headers:?}"));
    assert_eq!((server.get("/pool/pause").status, pool.health()), (405, actix_workpool::Health::Ready));

    assert_eq!(server.post("/pool/pause", &[("origin", &format!("http://{}", server.address))], "").status, 204);
    assert_eq!(server.get("/pool/stats").json()["health"]["status"], "paused");
    let mut events = pool.events().unwrap();
    for path in ["resume", "resize?min=1&max=3", "restart?worker=0"] {
        assert_eq!(server.post(&format!("/pool/{path}"), &[], "").status, 204);
    }
    next_event(&mut events, |event| {
        matches!(event, actix_workpool::Event::WorkerExited { reason: WorkerExit::Replaced, .. }).then_some(())
    });
    assert_eq!((pool.run(|| 1).wait(), stats(&pool).worker_range), (Ok(1), 1..=3));
    let bad = ["resize?min=2&max=1", "resize", "restart?worker=9"]
        .map(|path| server.post(&format!("/pool/{path}"), &[], "").status);
    assert_eq!(bad, [400, 400, 404]);
}

#[test]
fn it_answers_with_every_worker_stuck_and_shows_no_payload_or_key() {
    let (registry, account) = (Registry::new(), Account::gated());
    let pool = start(one_worker().queue_capacity(8).stuck_after(SOON).metrics(&registry));
    let shared = pool.clone();
    let server = Server::start(move |routes| {
        routes.service(Monitor::new(&shared, Access::public()).at("/pool"));
        routes.route("/metrics", metrics(&registry, Access::public()));
        routes.route("/closed", metrics(&registry, Access::token("secret")));
        routes.route("/live", liveness(&shared)).route("/ready", readiness(&shared));
    });
    assert_eq!(server.ask("HEAD", "/ready", &[], "").status, 200);
    let probes = || ["/live", "/ready"].map(|path| server.get(path).status);
    assert_eq!((probes(), server.get("/closed").status), ([200, 200], 401));
    let submit = |number| {
        Submit::new(account.charge(987_654_321)).idempotency_key(format!("private-{number}")).tenant("private")
    };
    let _jobs: Vec<_> = (0..14).map(|number| pool.send(submit(number))).collect();
    until(|| stats(&pool).stuck == 1);

    assert_eq!((probes(), server.get("/ready").text().as_str()), ([200, 503], r#"{"status":"stuck"}"#));
    let scrape = server.get("/metrics").ok();
    assert!(
        scrape.contains("waiting_jobs{pool=\"default\"} 8") && scrape.contains("\"queue_full\",pool=\"default\"} 5")
    );
    assert_eq!(server.get("/pool/tree").json()["workers"][0]["job"]["name"], "web::support::Charge");
    until(|| server.get("/pool/state").ok().contains("seems stuck in web::support::Charge"));
    for page in PATHS.map(|path| server.get(path).ok()) {
        assert!(!page.contains("987654321") && !page.contains("private"));
    }
    account.gate().open();
    pool.close(PATIENCE).wait();
    assert_eq!(
        (probes(), &server.get("/pool/state").json()["stats"]["health"]["status"]),
        ([503, 503], &"closed".into())
    );
}

#[test]
fn the_pool_samples_itself_while_nobody_watches() {
    let pool = start(one_worker());
    let server = serve(Monitor::new(&pool, Access::public()));
    let samples = || server.get("/pool/state").json()["samples"].as_array().unwrap().clone();
    pool.run(|| std::thread::sleep(std::time::Duration::from_millis(2500))).wait().unwrap();
    assert!(samples().iter().any(|sample| sample["running"] == 1));
    until(|| samples().last().unwrap()["succeeded"] == 1);
    assert!(samples().iter().any(|sample| sample["run"][0].as_f64().is_some_and(|median| median > 2.0)));
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_of_several_pools_and_the_alerts() {
    let registry = Registry::new();
    let pools = ["first", "se\"cond\\"].map(|name| start(one_worker().name(name).metrics(&registry)));
    pools[0].run(|| ()).wait().unwrap();
    let scrape = Server::start(move |routes| _ = routes.route("/", metrics(&registry, Access::public()))).get("/").ok();
    let mut check = Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    check.stdin.take().unwrap().write_all(scrape.as_bytes()).unwrap();
    assert!(check.wait().unwrap().success());

    let alerts = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/alerts.yml");
    assert!(Command::new("promtool").args(["check", "rules", alerts]).status().unwrap().success());
    let rules = std::fs::read_to_string(alerts).unwrap();
    let words = rules.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words
        // The Redis suite looks for those two.
        .filter(|word| {
            word.starts_with("workpool_") && !["workpool_redis_up", "workpool_shared_dead_letters"].contains(word)
        })
        .for_each(|name| assert!(scrape.contains(&format!("TYPE {name} ")), "{name}"));
    drop::<[Pool; 2]>(pools);
}
