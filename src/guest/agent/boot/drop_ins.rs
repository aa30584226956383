//! The small configuration files that the agent adds to an image. They are the same in every guest.

use std::io;
use std::path::Path;

use crate::system_file;

struct DropIn {
    path: &'static str,
    mode: u32,
    contents: &'static str,
}

/// All but the last lead to the variables that `login` writes.
const DROP_INS: [DropIn; 5] = [
    // Most images have their own, which does the same.
    DropIn {
        path: "/etc/profile",
        mode: 0o644,
        contents: "for file in /etc/profile.d/*.sh; do [ ! -r \"$file\" ] || . \"$file\"; done\nunset file\n",
    },
    DropIn {
        path: "/etc/profile.d/00-torpor.sh",
        mode: 0o644,
        contents: "[ ! -r /run/torpor/login/profile ] || . /run/torpor/login/profile\n",
    },
    DropIn {
        path: "/etc/sudoers.d/torpor",
        mode: 0o440,
        contents: "#includedir /run/torpor/login/sudoers.d\n",
    },
    DropIn {
        path: "/etc/ssh/sshd_config.d/torpor.conf",
        mode: 0o644,
        contents: "Include /run/torpor/login/sshd_config\n",
    },
    // Podman would pass on the proxy's loopback address, which leads nowhere from inside a container.
    DropIn {
        path: "/etc/containers/containers.conf.d/00-torpor.conf",
        mode: 0o644,
        contents: "[containers]\nhttp_proxy = false\n",
    },
];

/// Writes each file unless something has its name, so that emptying one turns it off for good.
pub fn install() -> io::Result<()> {
    for DropIn { path, mode, contents } in DROP_INS {
        let path = Path::new(path);
        if path.symlink_metadata().is_err() {
            system_file::replace(path, contents.as_bytes(), mode, None)?;
        }
    }
    Ok(())
}
