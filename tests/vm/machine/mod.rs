//! A guest as the Linux machine that programs expect.

mod copies;
mod debian;
mod filesystems;
mod logins;
mod modules;
mod runc;
mod users;
