//! Turns a URL into a client. The `redis` crate parses each address; this adds lists and Sentinel.

use std::time::Duration;

use redis::io::tcp::TcpSettings;
use redis::io::tcp::socket2::TcpKeepalive;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{
    ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, TlsCertificates, TlsMode,
};

use super::server::{Client, Target};
use crate::{Result, Tls};

fn certificates(tls: Tls) -> TlsCertificates {
    let client = |(certificate, key): (&[u8], &[u8])| ClientTlsConfig {
        client_cert: certificate.into(),
        client_key: key.into(),
    };
    TlsCertificates { root_cert: tls.root().map(Vec::from), client_tls: tls.client().map(client) }
}

/// Without `nodelay`, pipelined commands wait for each other's TCP acks. Keepalive stops a firewall
/// from forgetting an idle publisher.
pub(super) fn tcp_settings() -> TcpSettings {
    TcpSettings::default()
        .set_nodelay(true)
        .set_keepalive(TcpKeepalive::new().with_time(Duration::from_secs(30)))
}

pub(super) fn open(url: &str, tls: Option<&Tls>) -> Result<Client> {
    let url = Url::split(url.trim())?;
    let certificates =
        Tls::for_url(tls.cloned(), matches!(url.scheme, "rediss" | "valkeys"), "rediss")?
            .map(certificates);
    if url.is_sentinel {
        return sentinel(&url, certificates);
    }
    let open = |host| {
        let info = url.address(url.credentials, host, url.rest)?.set_tcp_settings(tcp_settings());
        Ok(match certificates.clone() {
            Some(certificates) => redis::Client::build_with_tls(info, certificates)?,
            None => redis::Client::open(info)?,
        })
    };
    let nodes = url.hosts.split(',').map(open).collect::<Result<_>>()?;
    Ok(Client(Target::Nodes { nodes, certificates }))
}

fn sentinel(url: &Url, certificates: Option<TlsCertificates>) -> Result<Client> {
    let (path, query) = url.rest.split_once('?').unwrap_or((url.rest, ""));
    let path = path.trim_start_matches('/');
    let (service, db) = path.split_once('/').unwrap_or((path, ""));
    if service.is_empty() {
        return Err(
            "a Sentinel URL names its service: write `redis+sentinel://host:26379/mymaster`".into(),
        );
    }
    let parameter =
        |name| query.split('&').find_map(|pair| pair.strip_prefix(name)).unwrap_or_default();
    let own_credentials =
        format!("{}:{}@", parameter("sentinel_username="), parameter("sentinel_password="));
    let with_port = |host: &str| match host.rsplit(']').next().is_some_and(|end| end.contains(':'))
    {
        true => host.to_owned(),
        false => format!("{host}:26379"),
    };
    let sentinels =
        url.hosts.split(',').map(|host| url.address(&own_credentials, &with_port(host), ""));
    let sentinels = sentinels.collect::<Result<Vec<_>>>()?;
    let primary = url.address(url.credentials, "primary", &format!("/{db}"))?;

    let addresses = sentinels.iter().map(|sentinel| sentinel.addr().clone());
    let mut builder = SentinelClientBuilder::new(addresses, service, SentinelServerType::Master)?
        .set_client_to_redis_db(primary.redis_settings().db())
        .set_client_to_redis_tcp_settings(tcp_settings());
    if let Some(username) = primary.redis_settings().username() {
        builder = builder.set_client_to_redis_username(username);
    }
    if let Some(password) = primary.redis_settings().password() {
        builder = builder.set_client_to_redis_password(password);
    }
    if let Some(username) = sentinels[0].redis_settings().username() {
        builder = builder.set_client_to_sentinel_username(username);
    }
    if let Some(password) = sentinels[0].redis_settings().password() {
        builder = builder.set_client_to_sentinel_password(password);
    }
    if matches!(primary.addr(), ConnectionAddr::TcpTls { .. }) {
        builder = builder
            .set_client_to_redis_tls_mode(TlsMode::Secure)
            .set_client_to_sentinel_tls_mode(TlsMode::Secure);
    }
    if let Some(certificates) = certificates {
        builder = builder
            .set_client_to_redis_certificates(certificates.clone())
            .set_client_to_sentinel_certificates(certificates);
    }
    Ok(builder.build()?.into())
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
        let (scheme, url) =
            url.split_once("://").ok_or("a Redis URL begins with `redis://` or `rediss://`")?;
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
        parsed.map_err(|error| format!("the Redis URL is not valid: {error}").into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_lists_of_hosts() {
        let url = Url::split("rediss+sentinel://u:p@ss@a:1,[::1]:2/main/3?x=y").unwrap();
        let (credentials, hosts, rest) = ("u:p@ss@", "a:1,[::1]:2", "/main/3?x=y");
        assert_eq!(url, Url { scheme: "rediss", is_sentinel: true, credentials, hosts, rest });
    }

    #[test]
    fn no_url_panics_or_shows_its_password() {
        let mut rng = fastrand::Rng::with_seed(11);
        for _ in 0..3000 {
            let scheme =
                rng.choice(["redis://", "redis+sentinel://", "http://", "redis:/", ""]).unwrap();
            let mut noise = || crate::text::noise(&mut rng, "@:/?#,[]% é", 0..3);
            let url = format!("{scheme}user:SECRET{}SECRET@host{}/0{}", noise(), noise(), noise());
            let shown = open(&url, None)
                .map_or_else(|error| error.to_string(), |client| client.0.describe());
            assert!(!shown.contains("SECRET"), "{url} gave {shown}");
        }
    }
}
