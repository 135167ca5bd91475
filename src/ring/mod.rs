//! UMEM, AF_XDP sockets and the hand-over between workers.
