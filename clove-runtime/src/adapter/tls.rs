//! Certificates, in the one form that every adapter takes.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::Result;

/// Certificates for a TLS URL, in PEM. Without them the system's roots are trusted.
#[derive(Clone, Default)]
pub struct Tls {
    root: Option<Vec<u8>>,
    client: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tls {
    /// Trusts this authority.
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.root = Some(pem.into());
        self
    }

    /// Presents this certificate to a server that asks for one.
    pub fn client_certificate(
        mut self,
        certificate: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        self.client = Some((certificate.into(), key.into()));
        self
    }

    /// The authority.
    pub fn root(&self) -> Option<&[u8]> {
        self.root.as_deref()
    }

    /// The client's certificate and its key.
    pub fn client(&self) -> Option<(&[u8], &[u8])> {
        self.client
            .as_ref()
            .map(|(certificate, key)| (&certificate[..], &key[..]))
    }

    /// The settings for a connection. They use the `rustls` provider that the application has
    /// installed, or else `ring`, and install none: that choice is the application's.
    pub fn client_config(&self) -> Result<rustls::ClientConfig> {
        let certificates = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(match self.root() {
            Some(pem) => certificates(pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[allow(deprecated, reason = "the other provider needs a long C build")]
        let provider = match CryptoProvider::get_default() {
            Some(installed) => Arc::clone(installed),
            None => Arc::new(ring::default_provider()),
        };
        let config = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        Ok(match self.client() {
            Some((certificate, key)) => config.with_client_auth_cert(
                certificates(certificate)?,
                PrivateKeyDer::from_pem_slice(key)?,
            )?,
            None => config.with_no_client_auth(),
        })
    }

    /// For a builder's `connect_with`: refuses certificates, since the application's own client would
    /// ignore them.
    pub fn refuse_for_own_client(tls: Option<&Self>) -> Result<()> {
        match tls {
            Some(_) => Err(
                "`tls(..)` has no effect on the client given to `connect_with`: set up \
                            TLS on that client, or use `connect(url)`"
                    .into(),
            ),
            None => Ok(()),
        }
    }

    /// Refuses certificates for a URL that is not secure, which would send in the clear what its
    /// author meant to protect.
    pub fn for_url(
        tls: Option<Self>,
        is_secure: bool,
        secure_scheme: &str,
    ) -> Result<Option<Self>> {
        if tls.is_some() && !is_secure {
            return Err(format!(
                "certificates were given, but the URL has no TLS: begin it with `{secure_scheme}`"
            )
            .into());
        }
        Ok(tls)
    }
}
