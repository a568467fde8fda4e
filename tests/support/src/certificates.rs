use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// A private authority, and one certificate for `localhost` that servers and clients both use. In PEM.
pub struct Certificates {
    pub ca: String,
    pub certificate: String,
    pub key: String,
    directory: TempDir,
}

impl Certificates {
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority
            .distinguished_name
            .push(DnType::CommonName, "Test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["localhost".to_owned()])
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap();

        let directory = TempDir::new().unwrap();
        let made = Self {
            ca: authority.pem(),
            certificate: certificate.pem(),
            key: key.serialize_pem(),
            directory,
        };
        for (path, pem) in made
            .paths()
            .iter()
            .zip([&made.ca, &made.certificate, &made.key])
        {
            std::fs::write(path, pem).unwrap();
        }
        made
    }

    /// The files of the authority, the certificate and the key.
    pub fn paths(&self) -> [String; 3] {
        ["ca.pem", "certificate.pem", "key.pem"]
            .map(|name| self.directory.path().join(name).display().to_string())
    }
}
