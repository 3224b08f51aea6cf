//! A farm's HTTP side.

use reqwest::{Method, RequestBuilder};

use super::*;

pub const WITH_HTTP: [&str; 2] = ["--http-port", "0"];

pub struct Web {
    pub url: String,
    client: reqwest::Client,
}

/// The status and the JSON of the reply.
pub async fn answer(request: RequestBuilder) -> (u16, Value) {
    let reply = soon(request.send()).await.unwrap();
    (reply.status().as_u16(), reply.json().await.unwrap())
}

impl Web {
    pub async fn of(farm: &Farm) -> Self {
        let url = format!("http://{}", farm.up.logged_field("serving HTTP", 0, "address").await);
        Self { url, client: reqwest::Client::builder().no_proxy().build().unwrap() }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url))
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        answer(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        answer(self.request(Method::POST, path).json(body)).await
    }

    pub async fn text(&self, path: &str) -> String {
        soon(self.request(Method::GET, path).send()).await.unwrap().error_for_status().unwrap().text().await.unwrap()
    }

    /// `series` is a metric's name and labels, as the page writes them.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let start = format!("ortyard_{series} ");
        self.text("/metrics").await.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }
}
