//! A farm's own certificate authority, which is trusted for its server and for nothing else.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};

fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "ortyard authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

/// A certificate and its key, in PEM.
pub fn authority() -> anyhow::Result<(String, String)> {
    let key = KeyPair::generate()?;
    Ok((authority_params().self_signed(&key)?.pem(), key.serialize_pem()))
}

/// A certificate and its key, in PEM. `hosts` are names or addresses.
pub fn for_server(authority_key: &str, hosts: Vec<String>) -> anyhow::Result<(String, String)> {
    let (mut params, key) = (CertificateParams::new(hosts)?, KeyPair::generate()?);
    params.distinguished_name.push(DnType::CommonName, "ortyard server");
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // Python refuses a certificate without it.
    params.use_authority_key_identifier_extension = true;
    let issuer = Issuer::new(authority_params(), KeyPair::from_pem(authority_key)?);
    Ok((params.signed_by(&key, &issuer)?.pem(), key.serialize_pem()))
}
