//! Who may see the monitor, and which requests another site has caused.

use std::fmt::{self, Debug};
use std::net::IpAddr;
use std::sync::Arc;

use actix_web::HttpRequest;
use actix_web::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use actix_web::http::{StatusCode, Uri};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use super::problem::Problem;
use super::response::Response;

/// Who may use a [`Monitor`](super::Monitor) or read [`metrics`](super::metrics).
#[derive(Clone)]
pub struct Access(Rule);

#[derive(Clone)]
enum Rule {
    /// Hashes compare in constant time.
    Token(blake3::Hash),
    Guard(Arc<dyn Fn(&HttpRequest) -> bool + Send + Sync>),
    Public,
}

impl Access {
    /// Those who send this token as `Authorization: Bearer`, or as the password that a browser asks
    /// for, with any user name. An empty token lets nobody in.
    pub fn token(token: impl AsRef<[u8]>) -> Self {
        Access(Rule::Token(blake3::hash(token.as_ref())))
    }

    /// The requests that `allows` accepts. Others get 403.
    pub fn guard(allows: impl Fn(&HttpRequest) -> bool + Send + Sync + 'static) -> Self {
        Access(Rule::Guard(Arc::new(allows)))
    }

    /// Anyone who can reach the server.
    pub fn public() -> Self {
        Access(Rule::Public)
    }

    pub(super) fn check(&self, request: &HttpRequest) -> Result<(), Response> {
        match &self.0 {
            Rule::Token(token) if offered_token(request).is_none_or(|offered| blake3::hash(&offered) != *token) => {
                let problem = Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", "send the monitor's token");
                Err(problem.to_response().with(WWW_AUTHENTICATE, r#"Basic realm="workpool", Bearer realm="workpool""#))
            }
            Rule::Guard(allows) if !allows(request) => Err(Problem::forbidden("this is not open to you").to_response()),
            Rule::Token(_) | Rule::Guard(_) | Rule::Public => Ok(()),
        }
    }

    /// Whether another site's page may have sent this. A site can point its own name at a public
    /// monitor's address, and so become its origin: such a monitor trusts only pages opened by address.
    pub(super) fn may_be_forged(&self, request: &HttpRequest) -> bool {
        let is_name = |host: &str| host != "localhost" && host.trim_matches(['[', ']']).parse::<IpAddr>().is_err();
        let is_from_a_name = origin(request).is_some_and(|origin| origin.host().is_none_or(is_name));
        is_cross_site(request) || matches!(self.0, Rule::Public) && is_from_a_name
    }
}

impl Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Rule::Token(_) => "Access::token(..)",
            Rule::Guard(_) => "Access::guard(..)",
            Rule::Public => "Access::public()",
        })
    }
}

fn offered_token(request: &HttpRequest) -> Option<Vec<u8>> {
    let (scheme, credentials) = request.headers().get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let token = match scheme.to_ascii_lowercase().as_str() {
        "bearer" => credentials.trim().into(),
        "basic" => STANDARD.decode(credentials.trim()).ok()?.splitn(2, |&byte| byte == b':').nth(1)?.to_vec(),
        _ => return None,
    };
    Some(token).filter(|token| !token.is_empty())
}

fn origin(request: &HttpRequest) -> Option<Uri> {
    request.headers().get(ORIGIN).map(|origin| Uri::try_from(origin.as_bytes()).unwrap_or_default())
}

/// Whether a browser says that a page of another origin sent this. Other clients send neither header.
pub(super) fn is_cross_site(request: &HttpRequest) -> bool {
    if let Some(site) = request.headers().get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    let host = request.headers().get(HOST).and_then(|host| host.to_str().ok());
    let host = host.or(request.uri().authority().map(|authority| authority.as_str()));
    origin(request).is_some_and(|origin| origin.authority().zip(host).is_none_or(|(origin, host)| origin != host))
}
