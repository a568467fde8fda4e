//! Certificates, in the one form that every adapter takes.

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
        self.client.as_ref().map(|(certificate, key)| (&certificate[..], &key[..]))
    }

    /// Readies `rustls` for a URL that `is_secure`. Refuses certificates for one that is not, which would
    /// send in the clear what its author meant to protect.
    pub fn for_url(
        tls: Option<Self>,
        is_secure: bool,
        secure_scheme: &str,
    ) -> Result<Option<Self>> {
        if is_secure {
            // An error means that the application has chosen a provider already.
            #[allow(deprecated, reason = "the other provider needs a long C build")]
            let _ = rustls::crypto::ring::default_provider().install_default();
        } else if tls.is_some() {
            return Err(format!(
                "certificates were given, but the URL has no TLS: begin it with `{secure_scheme}`"
            )
            .into());
        }
        Ok(tls)
    }
}
