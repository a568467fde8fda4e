//! Turns a URL into a client. The `redis` crate parses each address; this adds lists and Sentinel.

use std::sync::Arc;
use std::time::Duration;

use redis::io::tcp::TcpSettings;
use redis::io::tcp::socket2::TcpKeepalive;
use redis::{ConnectionInfo, IntoConnectionInfo};
use tokio_rustls::TlsConnector;

use super::sentinel::Service;
use super::server::{Client, Given};
use crate::{BrokerError, Result, Tls};

/// Without `nodelay`, pipelined commands wait for each other's TCP acks. Keepalive stops a firewall
/// from forgetting an idle publisher.
fn tcp_settings() -> TcpSettings {
    TcpSettings::default()
        .set_nodelay(true)
        .set_keepalive(TcpKeepalive::new().with_time(Duration::from_secs(30)))
}

pub(super) fn open(url: &str, tls: Option<Tls>) -> Result<Client, BrokerError> {
    client_for(url, tls).map_err(BrokerError::invalid)
}

fn client_for(url: &str, tls: Option<Tls>) -> Result<Client> {
    let url = Url::split(url.trim())?;
    let tls = if matches!(url.scheme, "rediss" | "valkeys") {
        Some(TlsConnector::from(Arc::new(
            tls.unwrap_or_default().client_config()?,
        )))
    } else {
        Tls::for_url(tls, false, "rediss")?;
        None
    };
    let given = if url.is_sentinel {
        Given::Service(Box::new(service(&url)?))
    } else {
        let servers = url
            .hosts
            .split(',')
            .map(|host| url.address(url.credentials, host, url.rest));
        Given::Servers(servers.collect::<Result<_>>()?)
    };
    Ok(Client { given, tls })
}

fn service(url: &Url) -> Result<Service> {
    let (path, query) = url.rest.split_once('?').unwrap_or((url.rest, ""));
    let path = path.trim_start_matches('/');
    let (service, db) = path.split_once('/').unwrap_or((path, ""));
    if service.is_empty() {
        return Err(
            "a Sentinel URL names its service: write `redis+sentinel://host:26379/mymaster`".into(),
        );
    }
    let parameter = |name| {
        let value = query
            .split('&')
            .find_map(|pair| pair.strip_prefix(name))
            .unwrap_or_default();
        // Before a host, these would end the login, and a part of it would be taken for the address.
        value
            .replace('/', "%2F")
            .replace('?', "%3F")
            .replace('#', "%23")
    };
    let own_credentials = format!(
        "{}:{}@",
        parameter("sentinel_username="),
        parameter("sentinel_password=")
    );
    let with_port = |host: &str| {
        // The colons of an IPv6 address are in brackets.
        let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
        if has_port {
            host.to_owned()
        } else {
            format!("{host}:26379")
        }
    };
    let sentinels = url
        .hosts
        .split(',')
        .map(|host| url.address(&own_credentials, &with_port(host), ""));
    Ok(Service {
        name: service.to_owned(),
        sentinels: sentinels.collect::<Result<_>>()?,
        primary: url.address(url.credentials, "primary", &format!("/{db}"))?,
    })
}

/// `scheme[+sentinel]://[credentials@]hosts[rest]`
#[derive(Debug, PartialEq)]
struct Url<'a> {
    scheme: &'a str,
    is_sentinel: bool,
    /// With its `@`, or empty.
    credentials: &'a str,
    hosts: &'a str,
    rest: &'a str,
}

impl<'a> Url<'a> {
    /// No error quotes the URL: one that does not parse has no known place for its password.
    fn split(url: &'a str) -> Result<Self> {
        let (scheme, url) = url
            .split_once("://")
            .ok_or("a Redis URL begins with `redis://` or `rediss://`")?;
        let (authority, rest) = url.split_at(url.find(['/', '?', '#']).unwrap_or(url.len()));
        if !authority.is_empty() && rest.contains('@') {
            return Err(
                "the Redis URL is not valid: percent-encode `/`, `?`, `#` and `@` in its password"
                    .into(),
            );
        }
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let plain = scheme.strip_suffix("+sentinel");
        Ok(Self {
            scheme: plain.unwrap_or(scheme),
            is_sentinel: plain.is_some(),
            credentials,
            hosts,
            rest,
        })
    }

    fn address(&self, credentials: &str, host: &str, rest: &str) -> Result<ConnectionInfo> {
        let parsed = format!("{}://{credentials}{host}{rest}", self.scheme).into_connection_info();
        let server = parsed.map_err(|error| format!("the Redis URL is not valid: {error}"))?;
        Ok(server.set_tcp_settings(tcp_settings()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_lists_of_hosts() {
        let url = Url::split("rediss+sentinel://u:p@ss@a:1,[::1]:2/main/3?x=y").unwrap();
        let expected = Url {
            scheme: "rediss",
            is_sentinel: true,
            credentials: "u:p@ss@",
            hosts: "a:1,[::1]:2",
            rest: "/main/3?x=y",
        };
        assert_eq!(url, expected);
    }

    #[test]
    fn no_url_panics_or_shows_its_password() {
        let mut rng = fastrand::Rng::with_seed(11);
        for _ in 0..3000 {
            let scheme = rng
                .choice(["redis://", "redis+sentinel://", "http://", "redis:/", ""])
                .unwrap();
            let mut noise = || crate::text::noise(&mut rng, "@:/?#,[]% é", 0..3);
            let url = format!(
                "{scheme}user:SECRET{}SECRET@host{}/0{}",
                noise(),
                noise(),
                noise()
            );
            let shown =
                open(&url, None).map_or_else(|error| error.to_string(), |client| client.describe());
            assert!(!shown.contains("SECRET"), "{url} gave {shown}");
        }
    }
}
