//! What Linux was told to do, read over netlink.
