//! Links `torpor-guest` statically, because it must run in any image, while `torpor` stays dynamic.
//!
//! Cargo cannot set `crt-static` for one binary. So the linker is shown scripts that have the names
//! of the shared libraries and point at the static archives.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const STAND_INS: [(&str, &[&str]); 7] = [
    ("libc.so", &["libc.a", "libgcc.a", "libgcc_eh.a"]),
    ("libgcc_s.so", &["libgcc_eh.a", "libgcc.a"]),
    ("libm.so", &["libm.a"]),
    ("libdl.so", &["libdl.a"]),
    ("libpthread.so", &["libpthread.a"]),
    ("librt.so", &["librt.a"]),
    ("libutil.so", &["libutil.a"]),
];

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=src/build.rs");
    let setting = |name| env::var(name).unwrap_or_default();
    // Every guest holds the agent in memory.
    println!("cargo::rustc-link-arg-bin=torpor-guest=-Wl,--strip-all");
    if setting("CARGO_CFG_TARGET_ENV") != "gnu" || setting("CARGO_CFG_TARGET_FEATURE").contains("crt-static")
    {
        return Ok(());
    }
    let directory = PathBuf::from(setting("OUT_DIR"));
    for (name, archives) in STAND_INS {
        let mut members = String::new();
        for archive in archives {
            let Some(path) = locate(archive) else {
                println!(
                    "cargo::error=torpor-guest needs {archive}: install the static C library \
                     (libc6-dev on Debian and Ubuntu, glibc-static on Fedora)"
                );
                return Ok(());
            };
            members += &format!(" \"{}\"", path.display());
        }
        fs::write(directory.join(name), format!("GROUP({members} )\n"))?;
    }
    println!("cargo::rustc-link-arg-bin=torpor-guest=-L{}", directory.display());
    println!("cargo::rustc-link-arg-bin=torpor-guest=-static-pie");
    Ok(())
}

fn locate(archive: &str) -> Option<PathBuf> {
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    let output = Command::new(linker).arg(format!("-print-file-name={archive}")).output().ok()?;
    let path = PathBuf::from(String::from_utf8(output.stdout).ok()?.trim());
    path.is_absolute().then_some(path)
}
