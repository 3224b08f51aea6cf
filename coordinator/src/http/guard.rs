//! Who may use the API. A browser sends what any page tells it to, even to loopback, so a request
//! has to come from this server's own page, or from no page.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ortyard_shared::{Code, Digest, Failure};

use super::exchange::Refusal;

pub struct Guard {
    /// Hashed, so that the time that a comparison takes tells nothing.
    token: Option<Digest>,
    /// Then an open port would give every user of this machine the coordinator's rights.
    nats_has_logins: bool,
}

impl Guard {
    pub fn new(token: Option<String>, nats_has_logins: bool) -> Self {
        Self { token: token.map(|token| Digest::of(token.as_bytes())), nats_has_logins }
    }

    fn check(&self, headers: &HeaderMap) -> Result<(), (StatusCode, &'static str)> {
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let is_foreign = match text("sec-fetch-site") {
            Some(site) => !matches!(site, "same-origin" | "none"),
            None => text("origin").is_some_and(|origin| origin.split_once("://").map(|(_, host)| host) != text("host")),
        };
        if is_foreign {
            return Err((StatusCode::FORBIDDEN, "a page from another origin may not use this API"));
        }
        let given = text("authorization")
            .and_then(|value| value.split_once(' '))
            .filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
        match &self.token {
            Some(token) if given.is_some_and(|(_, given)| Digest::of(given.trim().as_bytes()) == *token) => Ok(()),
            Some(_) => Err((
                StatusCode::UNAUTHORIZED,
                "send the coordinator's ORTYARD_HTTP_TOKEN as `Authorization: Bearer …`",
            )),
            None if self.nats_has_logins => Err((
                StatusCode::UNAUTHORIZED,
                "this farm has credentials and no token is set; start the coordinator with ORTYARD_HTTP_TOKEN",
            )),
            // Another site's name can be pointed at loopback, and its page is then of the same origin.
            None if text("host").is_none_or(is_loopback) => Ok(()),
            None => Err((
                StatusCode::FORBIDDEN,
                "without ORTYARD_HTTP_TOKEN, the host has to be localhost or a loopback address",
            )),
        }
    }
}

fn is_loopback(host: &str) -> bool {
    let is_local = |name: &str| {
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    };
    host.parse().is_ok_and(|host: Authority| is_local(host.host().trim_matches(['[', ']'])))
}

pub async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let Err((status, why)) = guard.check(request.headers()) else { return next.run(request).await };
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    (status, challenge, Refusal::from(Failure::new(Code::PermissionDenied, why))).into_response()
}
