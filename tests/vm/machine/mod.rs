//! A guest as the Linux machine that programs expect.

mod copies;
mod filesystems;
mod users;
