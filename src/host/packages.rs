//! Tells the operator how to install a missing program with this host's own package manager.

/// Software that Torpor needs from the host's distribution.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Package {
    Qemu,
    /// `mke2fs`, `e2fsck` and `resize2fs`.
    E2fsprogs,
    CaCertificates,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PackageManager {
    Apt,
    Dnf,
    Pacman,
    Zypper,
    Apk,
}

/// The command that installs `package` on this host, or plain words if the distribution is unknown.
pub fn install_hint(package: Package) -> String {
    let os_release = std::fs::read_to_string("/etc/os-release")
        .or_else(|_| std::fs::read_to_string("/usr/lib/os-release"))
        .unwrap_or_default();
    hint_for(package, &os_release)
}

fn hint_for(package: Package, os_release: &str) -> String {
    match PackageManager::from_os_release(os_release) {
        Some(manager) => format!("sudo {} {}", manager.install_command(), package.name_in(manager)),
        None => format!("install {} with this host's package manager", package.description()),
    }
}

/// The value of `key` in the text of an `os-release` file, without its quotes.
pub fn os_release_field<'a>(os_release: &'a str, key: &str) -> Option<&'a str> {
    let value = os_release.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='))?;
    Some(value.trim_matches(['"', '\'']))
}

impl PackageManager {
    /// A derived distribution has an `ID` of its own, and names its parents in `ID_LIKE`.
    fn from_os_release(os_release: &str) -> Option<Self> {
        let fields = ["ID", "ID_LIKE"].into_iter().filter_map(|key| os_release_field(os_release, key));
        fields.flat_map(str::split_whitespace).find_map(|distribution| match distribution {
            "debian" | "ubuntu" => Some(Self::Apt),
            "fedora" | "rhel" | "centos" => Some(Self::Dnf),
            "arch" => Some(Self::Pacman),
            "suse" | "opensuse" | "sles" => Some(Self::Zypper),
            "alpine" => Some(Self::Apk),
            _ => None,
        })
    }

    fn install_command(self) -> &'static str {
        match self {
            Self::Apt => "apt-get install --no-install-recommends",
            Self::Dnf => "dnf install",
            Self::Pacman => "pacman -S",
            Self::Zypper => "zypper install",
            Self::Apk => "apk add",
        }
    }
}

impl Package {
    fn name_in(self, manager: PackageManager) -> &'static str {
        use PackageManager::{Apk, Apt, Dnf, Pacman, Zypper};
        match (self, manager) {
            (Self::Qemu, Apt | Pacman) => "qemu-system-x86",
            (Self::Qemu, Dnf) => "qemu-system-x86-core",
            (Self::Qemu, Zypper) => "qemu-x86",
            (Self::Qemu, Apk) => "qemu-system-x86_64",
            // Alpine packages `resize2fs` apart from the rest.
            (Self::E2fsprogs, Apk) => "e2fsprogs e2fsprogs-extra",
            (Self::E2fsprogs, _) => "e2fsprogs",
            // SUSE's `ca-certificates` holds only the tools that manage certificates.
            (Self::CaCertificates, Zypper) => "ca-certificates-mozilla",
            (Self::CaCertificates, _) => "ca-certificates",
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Qemu => "QEMU for x86-64",
            Self::E2fsprogs => "e2fsprogs",
            Self::CaCertificates => "the CA certificates",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_names_the_package_manager_of_the_distribution_or_of_its_parent() {
        let apt = "sudo apt-get install --no-install-recommends qemu-system-x86";
        for (os_release, hint) in [
            ("VERSION_ID=\"12\"\nID=debian\n", apt),
            ("ID_LIKE=\"ubuntu debian\"\nID=linuxmint\n", apt),
            ("ID=fedora\n", "sudo dnf install qemu-system-x86-core"),
            ("ID='manjaro'\r\nID_LIKE='arch'\r\n", "sudo pacman -S qemu-system-x86"),
            ("ID=\"opensuse-leap\"\nID_LIKE=\"suse opensuse\"\n", "sudo zypper install qemu-x86"),
            ("ID=alpine\n", "sudo apk add qemu-system-x86_64"),
        ] {
            assert_eq!(hint_for(Package::Qemu, os_release), hint);
        }
    }

    #[test]
    fn an_unknown_distribution_is_told_no_command() {
        for os_release in ["", "ID=nixos\n", "# ID=debian\nIDEA=debian\n"] {
            let hint = hint_for(Package::E2fsprogs, os_release);
            assert_eq!(hint, "install e2fsprogs with this host's package manager");
        }
    }
}
