//! What is found wrong with a packet before the rules see it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A capture's link header, which is gone by the time the frame is decoded.
    ShortCooked,
    ShortHdlc,
    ShortLoopback,
    LoopbackFamily,
    RawVersion,
    /// A fragment repeats bytes of an earlier one.
    Overlap,
    /// It lies inside more tunnels than are followed.
    Nesting,
}
