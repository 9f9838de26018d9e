//! Headless Chromium, by way of chromedriver.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::server::{JSON, ask};
use crate::support::until;

pub struct Browser {
    driver: Child,
    session: String,
}

impl Browser {
    pub fn open(url: &str) -> Browser {
        let mut driver = Command::new("chromedriver").arg("--port=0").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port =
            lines.find_map(|line| Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned()));
        let mut browser = Browser { driver, session: format!("http://127.0.0.1:{}/session", port.unwrap()) };
        let mut flags =
            vec!["--headless", "--disable-gpu", "--disable-background-networking", "--disable-dev-shm-usage"];
        // Chromium does not start as root with its sandbox.
        flags.extend((Command::new("id").arg("-u").output().unwrap().stdout == b"0\n").then_some("--no-sandbox"));
        let wanted = json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session = browser.command("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session = format!("{}/{}", browser.session, session["sessionId"].as_str().unwrap());
        browser.command("/url", json!({ "url": url }));
        browser
    }

    #[track_caller]
    pub fn command(&self, path: &str, arguments: Value) -> Value {
        let answer = ask("POST", &format!("{}{path}", self.session), &[JSON], arguments.to_string().as_bytes());
        answer.ok();
        answer.json()["value"].take()
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.command("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn click(&self, selector: &str) {
        let found = self.command("/element", json!({ "using": "css selector", "value": selector }));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.command(&format!("/element/{id}/click"), json!({}));
    }

    /// The visible text of the first match.
    pub fn text(&self, selector: &str) -> String {
        let text = self.evaluate(&format!(
            "[document.querySelector({selector:?})].find(found => found?.checkVisibility())?.innerText"
        ));
        text.as_str().unwrap_or_default().to_owned()
    }

    #[track_caller]
    pub fn wait_for(&self, selector: &str, text: &str) {
        until(|| self.text(selector).contains(text));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        ask("DELETE", &self.session, &[], b"");
        _ = (self.driver.kill(), self.driver.wait());
    }
}
