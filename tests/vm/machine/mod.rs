//! A guest as the Linux machine that programs expect.

mod copies;
mod debian;
mod filesystems;
mod runc;
mod users;
