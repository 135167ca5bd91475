//! The control socket, and what drives xskfw through it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use xskfw::lab::SERVER;

use crate::support::*;

#[test]
fn another_user_is_refused_even_if_the_socket_is_opened_to_all() -> Result<()> {
    let lab = plain_lab()?;
    let _daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    // The checkout may lie where nobody else can go.
    lab.firewall.run(&format!("install -m 755 {BINARY} /run/client; chmod 755 /run"))?;
    for opening in ["true", "chmod 755 /run/xskfw; chmod 666 /run/xskfw/control"] {
        lab.firewall.run(opening)?;
        for command in ["status", "flows", "reload", "kill --port 80", "top --json", "capture -w /dev/null"] {
            let mut process = lab.firewall.start(&format!(
                "setpriv --reuid 65534 --regid 65534 --clear-groups /run/client {command}"
            ))?;
            let is_refused = !process.wait()?.success() && process.stdout().is_empty();
            assert!(is_refused && process.stderr().contains("for root only"), "{}", process.transcript());
        }
    }
    Ok(())
}

#[test]
fn a_garbled_request_harms_nothing() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = start(&lab, BOTH_PORTS, WATCH)?;
    let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?;
    let connect = || lab.firewall.enter(|| UnixStream::connect("/run/xskfw/control"));
    let mut random = fastrand::Rng::with_seed(1);
    let requests = [
        Vec::new(),
        b"\n".to_vec(),
        b"\"stat".to_vec(),
        b"{\"kill\":{}}\n".to_vec(),
        b"{\"top\":-1}\n".to_vec(),
        b"{\"capture\":{\"ports\":[],\"direction\":\"in\",\"filter\":\"\\u0000\"}}\n".to_vec(),
        vec![b'['; 60_000],
        (0..4096).map(|_| random.u8(..)).collect(),
    ];
    let _silent = connect()?;
    for request in requests {
        let (mut stream, mut answer) = (connect()?, [0]);
        stream.write_all(&request)?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_exact(&mut answer)?;
        assert_eq!(&answer, b"!", "{}", request.escape_ascii());
    }
    assert!(connect()?.write_all(&vec![b'x'; 16 << 20]).is_err(), "an endless request was read to its end");
    echo.chat(3)?;
    assert_eq!(daemon.status()?["healthy"], true);
    assert!(!daemon.process.stderr().contains("panicked"));
    Ok(())
}
