//! Protocols that are recognised, so that rules can name them, but not parsed.

use super::{Guess, Opening, Protocol, ToClient, ToServer};

pub(super) static SMTP: Protocol =
    Protocol::over_tcp(&["smtp"], |opening| opening.starts(ToServer, &["EHLO", "HELO", "QUIT"]));

pub(super) static FTP: Protocol = Protocol::over_tcp(&["ftp"], |opening| {
    opening.starts(ToServer, &["USER ", "PASS ", "PORT ", "FEAT"]).or(opening.starts(ToClient, &["220 ("]))
});

pub(super) static FTP_DATA: Protocol = Protocol::over_tcp(&["ftp-data"], |_| Guess::No);

pub(super) static IMAP: Protocol = Protocol::over_tcp(&["imap"], |opening: &Opening| {
    opening.starts(ToClient, &["* OK "]).or(opening.starts(ToServer, &["1 CAPABILITY"]))
});
