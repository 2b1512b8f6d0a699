//! From a remote's URL to a client for it. Credentials come from the environment, and stay out of every message.

use super::RemoteError;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ClientConfigKey, ObjectStore, RetryConfig};
use std::path::Path;
use std::time::Duration;

const SECRETS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

pub struct Address<'a> {
    pub url: &'a str,
    /// What a relative folder starts from.
    pub base: &'a Path,
    pub instance_credentials: bool,
}

/// A server may repeat the key in its refusal.
pub fn without_secrets(mut message: String) -> String {
    for secret in SECRETS.iter().filter_map(|name| std::env::var(name).ok()).filter(|secret| secret.len() > 3) {
        message = message.replace(&secret, "***");
    }
    message
}

pub(super) fn connect(address: &Address, creates: bool) -> Result<Box<dyn ObjectStore>, RemoteError> {
    match address.url.split_once("://").unwrap_or(("file", address.url)) {
        ("file", folder) => {
            let folder = address.base.join(folder);
            let opened = if creates { std::fs::create_dir_all(&folder) } else { folder.read_dir().map(drop) };
            opened.map_err(|error| RemoteError::Failed(format!("cannot open {}: {error}", folder.display())))?;
            Ok(Box::new(LocalFileSystem::new_with_prefix(folder)?))
        }
        (_, rest) if rest.contains('@') => {
            Err(RemoteError::Address("it holds credentials; put those in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"))
        }
        ("s3", rest) => {
            let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            Ok(Box::new(PrefixStore::new(s3(address.instance_credentials)?.with_bucket_name(bucket).build()?, prefix)))
        }
        _ => Err(RemoteError::Address(
            "it has to be a folder or s3://BUCKET/PREFIX; for another server than Amazon's, set AWS_ENDPOINT_URL",
        )),
    }
}

fn s3(instance_credentials: bool) -> Result<AmazonS3Builder, RemoteError> {
    let builder = AmazonS3Builder::from_env();
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let has = |names: [&str; 2]| names.iter().all(|name| variable(name).is_some());
    let is_anonymous = variable("AWS_SKIP_SIGNATURE").is_some_and(|value| value == "true");
    // With none of these, object_store would ask the instance's metadata service.
    if !(instance_credentials
        || is_anonymous
        || has([SECRETS[0], SECRETS[1]])
        || has(["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"]))
    {
        let remedy = "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or `instance-credentials = true` in testimpact.toml";
        return Err(RemoteError::Failed(remedy.into()));
    }
    if SECRETS.iter().filter_map(|name| variable(name)).any(|secret| secret.contains(char::is_control)) {
        return Err(RemoteError::Failed("a credential holds a line break or another control character".into()));
    }
    let endpoint = builder.get_config_value(&AmazonS3ConfigKey::Endpoint).unwrap_or_default();
    if endpoint.contains('@') {
        return Err(RemoteError::Address(
            "its endpoint holds credentials; put those in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        ));
    }
    let is_loopback =
        ["http://127.0.0.1:", "http://localhost:", "http://[::1]:"].iter().any(|start| endpoint.starts_with(start));
    if endpoint.starts_with("http:") && !is_loopback && variable("AWS_ALLOW_HTTP").is_none() {
        return Err(RemoteError::Address("its endpoint is not encrypted; use https, or set AWS_ALLOW_HTTP=true"));
    }
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(1), ..BackoffConfig::default() };
    let builder = builder.with_retry(RetryConfig { backoff, max_retries: 2, retry_timeout: Duration::from_secs(20) });
    let builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ConnectTimeout), "5s");
    Ok(if is_loopback { builder.with_allow_http(true) } else { builder })
}
