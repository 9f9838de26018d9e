//! The dashboard, in a browser.

use actix_workpool::web::{Access, Monitor};
use actix_workpool::{Health, Pool};
use serde_json::json;

use crate::browser::Browser;
use crate::monitor::serve;
use crate::server::Server;
use crate::support::*;

const MARKUP: &str = "</script><img src=x onerror=document.title='run'>";

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn the_page_shows_an_incident_as_text_and_says_when_it_loses_the_server() {
    let pool = start(one_worker().name(MARKUP).queue_capacity(1).stuck_after(SOON));
    let monitor = Monitor::new(&pool, Access::public());
    let server = serve(monitor.clone());
    let browser = Browser::open(&format!("http://{}/pool", server.address));
    browser.wait_for("#health", "ready");
    assert_eq!((browser.text("h1").as_str(), browser.text("#controls").as_str()), (MARKUP, ""));

    assert_eq!(code(pool.run(|| panic!("{MARKUP}")).wait()), "panicked");
    let gate = Gate::holding(&pool, 1);
    let _jobs = [(); 3].map(|()| pool.run(|| ()));
    let shown = [
        ("#trouble", "Every worker is stuck"),
        ("#tree", "stuck for"),
        ("#tree", "support::Gate"),
        ("#tree", "1 restart"),
        ("#tree", MARKUP),
        ("#events", MARKUP),
        ("#charts", "queue_full"),
        ("#charts", "waiting 1"),
        ("#tiles", "2 in all"),
    ];
    shown.into_iter().for_each(|(part, text)| browser.wait_for(part, text));
    assert_eq!(browser.evaluate("document.images.length"), 0);
    assert_eq!(
        browser.evaluate("performance.getEntriesByType('resource').every(entry => entry.name.startsWith(origin))"),
        true
    );
    assert_eq!(browser.command("/se/log", json!({ "type": "browser" })), json!([]));

    let backgrounds = ["light", "dark"].map(|theme| {
        browser.click(&format!("#theme [value={theme}]"));
        browser.evaluate("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(backgrounds[0], backgrounds[1]);
    let phone = json!({ "width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false });
    browser.command("/goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": phone }));
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= 360"), true);

    let port = server.address.port();
    drop(server);
    browser.wait_for("#lost", "Lost the server");
    gate.open();
    let _server = Server::on(port, 1, move |routes| _ = routes.service(monitor.clone().at("/pool")));
    browser.wait_for("#health", "ready");
    assert_eq!(browser.text("#lost"), "");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn the_controls_work_behind_a_token() {
    let pool = start(Pool::builder().workers(1));
    let server = serve(Monitor::new(&pool, Access::token("secret")).controls());
    let browser = Browser::open(&format!("http://anyone:secret@{}/pool/", server.address));
    browser.wait_for("#pause", "Pause");
    browser.click("#pause");
    browser.wait_for("#pause", "Resume");
    assert_eq!(pool.health(), Health::Paused);
    browser.click("#pause");
    browser.wait_for("#health", "ready");

    for (least, part, text) in [(3, "#refused", "not a range"), (2, "#tree", "Worker 1")] {
        browser.click("#open-resize");
        browser.evaluate(&format!("[min.value = {least}, max.value = 2]"));
        browser.click("#resize .primary");
        browser.wait_for(part, text);
    }
    browser.click("[aria-label='Restart Worker 1']");
    browser.command("/alert/accept", json!({}));
    browser.wait_for("#events", "Worker 1 was replaced");
}
