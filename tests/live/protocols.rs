//! Real clients and servers: a rule blocks one transfer, and its harmless twin passes.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use anyhow::{Result, ensure};
use xskfw::lab::{CLIENT, Host, Lab, Process, SERVER, WAN, wait_until};

use crate::support::*;

const CURL: &str = "curl --silent --show-error --max-time 25";
const FILES: &str = "mkdir -p /run/files /run/empty; echo a-harmless-text > /run/files/good; echo a-hostile-text > /run/files/bad";

/// Starts a server with /run/files to serve, and returns once it listens.
fn serve(host: &Host, port: u16, command: &str) -> Result<Process> {
    host.run(FILES)?;
    let server = host.start(command)?;
    let listens = || host.succeeds(&format!("ss -Hltn sport = {port} | grep -q .")).unwrap_or(false);
    ensure!(wait_until(listens), "nothing listens: {}", server.transcript());
    Ok(server)
}

/// `transfer` makes the client's command from a file's name. Returns what the harmless one printed.
fn blocks_only_the_bad_one(lab: &Lab, rule: &str, transfer: impl Fn(&str) -> String) -> Result<String> {
    let daemon = start(lab, BOTH_PORTS, &format!("reject {rule} sid:1;)"))?;
    let output = lab.client.run(&transfer("good"))?;
    assert_eq!(daemon.fast_log()?, "");
    let hostile = lab.client.run(&format!("timeout 3 {} 2>&1 || echo failed", transfer("bad")))?;
    assert!(hostile.ends_with("failed\n") && !hostile.contains("a-hostile-text"), "{hostile}");
    assert!(alerts(&daemon, 1, 1)?[0].contains("[Drop]"));
    Ok(output)
}

#[test]
fn an_http_2_request() -> Result<()> {
    let lab = plain_lab()?;
    let _server = serve(&lab.server, 80, "nghttpd --no-tls --htdocs /run/files 80")?;
    let rule = r#"http2 any any -> any any (http.uri; content:"/bad";"#;
    let fetch = |name: &str| format!("{CURL} --http2-prior-knowledge http://{}/{name}", SERVER.ipv4);
    assert_eq!(blocks_only_the_bad_one(&lab, rule, fetch)?, "a-harmless-text\n");
    Ok(())
}

#[test]
fn an_smb_file_name() -> Result<()> {
    for dialect in ["NT1", "SMB3"] {
        let lab = plain_lab()?;
        let folders = [
            "private dir",
            "lock directory",
            "state directory",
            "cache directory",
            "pid directory",
            "ncalrpc dir",
        ];
        let folders: String = folders.iter().map(|setting| format!("{setting} = /run/smb\n")).collect();
        let share = "[files]\npath = /run/files\nguest ok = yes\n";
        lab.server.run("mkdir /run/smb")?;
        lab.server.write(
            "/run/smb.conf",
            &format!("[global]\n{folders}map to guest = bad user\nserver min protocol = NT1\n{share}"),
        )?;
        let _server =
            serve(&lab.server, 445, "smbd --foreground --no-process-group -l /run/smb -s /run/smb.conf")?;
        let client =
            format!("smbclient //{}/files -U % -m {dialect} --option='client min protocol=NT1'", SERVER.ipv4);
        let rule = r#"smb any any -> any any (file.name; content:"bad";"#;
        let output = blocks_only_the_bad_one(&lab, rule, |name| format!("{client} -E -c 'get {name} -'"))?;
        assert_eq!(output, "a-harmless-text\n");
    }
    Ok(())
}

#[test]
fn a_mail_attachment() -> Result<()> {
    let lab = plain_lab()?;
    let server = serve(&lab.server, 25, "/usr/bin/python3 -u -m aiosmtpd --nosetuid --listen 0.0.0.0:25")?;
    lab.client.run(FILES)?;
    let envelope = format!("smtp://{} --mail-from a@a.test --mail-rcpt b@b.test", SERVER.ipv4);
    let send = |name: &str| format!("{CURL} {envelope} --form '=@/run/files/{name};encoder=base64'");
    blocks_only_the_bad_one(&lab, r#"smtp any any -> any any (file.data; content:"hostile";"#, send)?;
    assert!(server.stdout().contains(r#"filename="good""#) && !server.stdout().contains(r#"filename="bad""#));
    Ok(())
}

fn ftp_server(host: &Host) -> Result<Process> {
    let settings = "listen_ipv6=YES\nanonymous_enable=YES\nanon_root=/run/files\n\
        secure_chroot_dir=/run/empty\nseccomp_sandbox=NO\nconnect_from_port_20=YES\nidle_session_timeout=30\n";
    host.write("/run/vsftpd.conf", settings)?;
    serve(host, 21, "vsftpd /run/vsftpd.conf")
}

#[test]
fn an_ftp_download() -> Result<()> {
    let lab = plain_lab()?;
    let _server = ftp_server(&lab.server)?;
    let rule = r#"ftp-data any any -> any any (file.name; content:"bad"; file.data; content:"hostile";"#;
    let fetch = |name: &str| format!("{CURL} ftp://{}/{name}", SERVER.ipv4);
    assert_eq!(blocks_only_the_bad_one(&lab, rule, fetch)?, "a-harmless-text\n");
    Ok(())
}

/// With EPRT, PORT, EPSV and PASV.
const MODES: [&str; 4] = ["-P -", "-P - --disable-eprt", "", "--disable-epsv --no-ftp-skip-pasv-ip"];

/// Two downloads on one control connection, so that the second follows moved sequence numbers.
fn downloads(client: &Host, server: IpAddr, mode: &str) -> Result<()> {
    let url = format!("ftp://{}", SocketAddr::new(server, 21));
    assert_eq!(
        client.run(&format!("{CURL} {mode} {url}/good {url}/bad"))?,
        "a-harmless-text\na-hostile-text\n"
    );
    Ok(())
}

const ONLY_FTP: &str = r#"
    [zones]
    lan = ["lan"]
    wan = ["wan"]
    [policy]
    default = "drop"
    [[policy.rule]]
    from = "lan"
    to = "wan"
    proto = "tcp"
    port = 21
    action = "accept"
"#;

#[test]
fn ftp_works_through_masquerading_and_a_policy_that_names_only_its_port() -> Result<()> {
    for (arguments, rules) in [
        ("", NO_RULES),
        ("--masquerade wan --set forwarding=direct", WATCH),
        ("--masquerade wan --set forwarding=kernel", NO_RULES),
    ] {
        let lab = plain_lab()?;
        let _server = ftp_server(&lab.server)?;
        lab.firewall.write("/run/xskfw.toml", ONLY_FTP)?;
        let _daemon = start(&lab, &format!("{BOTH_PORTS} -c /run/xskfw.toml {arguments}"), rules)?;
        for (server, mode) in SERVER.both().into_iter().flat_map(|server| MODES.map(|mode| (server, mode))) {
            downloads(&lab.client, server, mode)?;
        }
    }
    Ok(())
}

#[test]
fn ftp_works_through_a_forwarded_port() -> Result<()> {
    let lab = plain_lab()?;
    let _server = ftp_server(&lab.client)?;
    let forward = format!(
        "[[nat.destination]]\nin = \"wan\"\nproto = \"tcp\"\nport = 21\nto = \"{}:21\"\n",
        CLIENT.ipv4
    );
    lab.firewall.write("/run/xskfw.toml", &forward)?;
    let _daemon = start(&lab, &format!("{BOTH_PORTS} -c /run/xskfw.toml --masquerade wan"), NO_RULES)?;
    MODES.into_iter().try_for_each(|mode| downloads(&lab.server, WAN.ipv4, mode))
}

#[test]
fn an_announcement_opens_its_own_port_once_and_no_other() -> Result<()> {
    for (arguments, line, opens) in [
        ("", "|2000|", true),
        ("--set ftp-ports=[]", "|2000|", false),
        ("", "|2001|", false),
        ("", "9|2000|", false),
    ] {
        let lab = plain_lab()?;
        lab.firewall.write("/run/xskfw.toml", ONLY_FTP)?;
        let _daemon = start(&lab, &format!("{BOTH_PORTS} -c /run/xskfw.toml {arguments}"), NO_RULES)?;
        let _data = lab.client.enter(|| TcpListener::bind((CLIENT.ipv4, 2000)))?;
        let listener = lab.server.enter(|| TcpListener::bind((SERVER.ipv4, 21)))?;
        let mut control = lab.client.enter(|| TcpStream::connect((SERVER.ipv4, 21)))?;
        control.write_all(format!("EPRT |1|{}{line}\r\n", CLIENT.ipv4).as_bytes())?;
        let mut accepted = listener.accept()?.0;
        accepted.read_exact(&mut [0; 4])?;
        let connects = |patience| {
            lab.server.enter(|| TcpStream::connect_timeout(&(CLIENT.ipv4, 2000).into(), patience)).is_ok()
        };
        assert!(!opens || connects(xskfw::lab::PATIENCE));
        assert!(!connects(SILENCE), "{arguments} {line}");
    }
    Ok(())
}
