//! A replay for each protocol, beside Suricata: copies of one real capture, and a rule that reads it.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::contender::Contender;
use crate::replay::{SHARED, compare_on, mix};
use crate::report::Samples;

/// The protocol, the conformance case that lends its capture, and rules of which the first matches there.
#[rustfmt::skip]
const REPLAYS: &[(&str, &str, &[&str])] = &[
    ("http2", "http2-host", &[r#"http.host; content:"play.google";"#]),
    ("quic", "quic-ietf", &[r#"quic.sni; content:"msquic";"#]),
    ("smb", "smb2-03-rule", &[r#"file.data; content:"%PDF-1.5";"#]),
    ("dcerpc", "dcerpc--dcerpc-dce-stub-data", &[r#"flow:to_server; dcerpc.stub_data; content:"|09 00 00 00|";"#]),
    ("smtp", "smtp-keywords", &[r#"file.data; content:"Version 4.9";"#]),
    ("ftp", "detect-ftp--ftp-mode-02", &[r#"content:"RETR resume";"#, "ftpbounce;"]),
    ("krb5", "bug-8278-krb5-03", &["krb5_err_code:25;"]),
    ("dhcp", "dhcp-eve-extended", &["dhcp.leasetime:<7200;"]),
    ("ntp", "ntp-keywords", &[r#"content:"LOCL";"#, "app-layer-event:ntp.malformed_data;"]),
    ("snmp", "snmp-community", &[r#"snmp.community; content:"R0_C";"#]),
    ("sip", "sip-method", &[r#"sip.method; content:"REGISTER";"#]),
    ("tftp", "output-eve-tftp-01", &[r#"content:"rfc1350";"#]),
    ("ike", "ikev1-rules", &[r#"ike.vendor; content:"4a131c81";"#]),
    ("nfs", "nfs4-01", &["flow:to_server; nfs.version:4;"]),
];
/// Enough alerts to show that both engines read the same, and too few for the log to be what is measured.
const FEW: &str = "threshold: type limit, track by_rule, count 100, seconds 86400;";

pub fn compare() -> Result<Vec<(String, Samples)>> {
    let mut tables = Vec::new();
    for &(protocol, case, tests) in REPLAYS {
        let folder = tempfile::tempdir()?;
        fs::copy(
            Path::new(SHARED).join("conformance/cases").join(case).join("input.pcap"),
            folder.path().join("a.pcap"),
        )?;
        let capture = mix(protocol, folder.path(), &["--megabytes", "100"])?;
        let rule = |(test, sid)| format!("alert {protocol} any any -> any any ({test} {FEW} sid:{sid};)\n");
        let rules: String = tests.iter().zip(1..).map(rule).collect();
        let measured = compare_on(&rules, &[(protocol, capture)], &[Contender::SuricataReplay])?;
        tables.extend(measured.into_iter().filter(|(title, _)| title != "loading").take(1));
    }
    Ok(tables)
}
