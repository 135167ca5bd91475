//! Start-up, threads, the control socket and shutdown.
