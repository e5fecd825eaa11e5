//! Whether a delivery's raw bytes come from whoever holds the source's secret.

use axum::http::HeaderMap;
use data_encoding::HEXLOWER_PERMISSIVE;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tailpost_config::SourceKind;
use tailpost_protocol::event::form_payload;

pub(super) fn header<'a>(headers: &'a HeaderMap, names: &[&str]) -> &'a str {
    names.iter().find_map(|name| headers.get(*name)?.to_str().ok()).unwrap_or_default()
}

/// What a delivery offers as proof, if it offers anything.
pub(super) fn proof(kind: SourceKind, headers: &HeaderMap) -> Option<&str> {
    let proof = match kind {
        SourceKind::Github => header(headers, &["x-hub-signature-256"]).strip_prefix("sha256="),
        SourceKind::Gitea | SourceKind::Forgejo => {
            Some(header(headers, &["x-forgejo-signature", "x-gitea-signature"]))
        }
        SourceKind::Cairn => header(headers, &["x-cairn-signature"]).strip_prefix("sha256="),
        SourceKind::Generic => header(headers, &["authorization"])
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token.trim()),
        SourceKind::Telegram => None,
    };
    proof.filter(|proof| !proof.is_empty())
}

/// Both comparisons take the same time wherever the difference is.
pub(super) fn is_genuine(kind: SourceKind, secret: &str, proof: &str, body: &[u8]) -> bool {
    let mac = |bytes: &[u8]| {
        Hmac::<Sha256>::new_from_slice(secret.as_bytes())
            .expect("HMAC takes a key of any length")
            .chain_update(bytes)
    };
    // Of a form, these two sign only the JSON in it. GitHub signs it whole.
    let form = matches!(kind, SourceKind::Gitea | SourceKind::Forgejo).then(|| form_payload(body)).flatten();
    let body = form.as_ref().map_or(body, String::as_bytes);
    match kind {
        SourceKind::Generic => {
            mac(secret.as_bytes()).verify(&mac(proof.as_bytes()).finalize().into_bytes()).is_ok()
        }
        _ => HEXLOWER_PERMISSIVE
            .decode(proof.as_bytes())
            .is_ok_and(|signature| mac(body).verify_slice(&signature).is_ok()),
    }
}
