//! Lets clients in, as the server's authorisation callout.
//!
//! All clients have one password. As one NATS user they could subscribe to each other's replies, so
//! each connection is granted only the inboxes of the user name that it has made up.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::StreamExt;
use ortyard_shared::connection::Connection;
use ortyard_shared::roles::Role;
use ortyard_shared::{Digest, Name};
use serde_json::{Value, json};

use super::Access;

const REQUESTS: &str = "$SYS.REQ.USER.AUTH";
/// Whoever knows a name can read its replies, so a person's own will not do.
const UNGUESSABLE: usize = 16;
/// The account of a server that names none.
const ACCOUNT: &str = "$G";

impl Access {
    pub async fn let_clients_in(&self, admin: &Connection) -> anyhow::Result<impl Future<Output = ()>> {
        let mut requests = admin.nats.subscribe(REQUESTS).await?;
        admin.round_trip().await?;
        Ok(async move {
            while let Some(request) = requests.next().await {
                if let Some((reply, answer)) = request.reply.zip(self.answer(&request.payload)) {
                    admin.tell(reply, answer).await;
                }
            }
        })
    }

    /// Only the server can publish a request, so its signature needs no check.
    fn answer(&self, request: &[u8]) -> Option<String> {
        let claims = URL_SAFE_NO_PAD.decode(request.split(|byte| *byte == b'.').nth(1)?).ok()?;
        let request = serde_json::from_slice::<Value>(&claims).ok()?["nats"].take();
        let [user, password] =
            ["user", "pass"].map(|field| request["connect_opts"][field].as_str().unwrap_or_default());
        // By their hashes, so that the time it takes tells nothing.
        let is_known = Digest::of(password.as_bytes()) == Digest::of(self.secrets.client_password.as_bytes());
        let mut verdict = match (is_known, user.len() >= UNGUESSABLE && user.parse::<Name>().is_ok()) {
            (false, _) => json!({"error": "the credentials are not this farm's"}),
            (_, false) => json!({"error": "a client's user name has to be 16 to 64 random letters and digits"}),
            (true, true) => {
                let permissions = Role::Client.permissions(&self.names, &Role::Client.inbox_prefix(user));
                let rights = json!({
                    "pub": permissions.publish, "sub": permissions.subscribe,
                    "subs": -1, "data": -1, "payload": -1, "type": "user", "version": 2,
                });
                json!({"jwt": self.signed(json!({"sub": request["user_nkey"], "aud": ACCOUNT, "name": "client", "nats": rights}))?})
            }
        };
        (verdict["type"], verdict["version"]) = ("authorization_response".into(), 2.into());
        self.signed(json!({"sub": request["user_nkey"], "aud": request["server_id"]["id"], "nats": verdict}))
    }

    fn signed(&self, mut claims: Value) -> Option<String> {
        claims["iss"] = self.issuer.public_key().into();
        let parts =
            [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
        let signed = parts.join(".");
        Some(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(self.issuer.sign(signed.as_bytes()).ok()?)))
    }
}
