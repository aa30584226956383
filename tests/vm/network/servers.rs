//! Debian's PostgreSQL, Redis and OpenSSH, on loopback and as an ordinary user.

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Signal, getgid, getuid};

use super::{run_script, succeed};
use crate::common::*;

const NOBODY: u32 = 65534;
const LIBRARIES: [&str; 2] = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];

/// The servers are stopped when this is dropped. To all of them the user is called `agent`.
pub struct Servers {
    /// Holds the programs and their data. It is outside the build directory, which their user may not reach.
    directory: tempfile::TempDir,
    uid: u32,
    gid: u32,
    running: Vec<Child>,
}

/// A bare repository whose one commit has the file `greeting`.
pub struct GitOverSsh {
    pub port: u16,
    pub path: PathBuf,
    pub private_key: PathBuf,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Servers {
    pub fn new() -> Self {
        let unpacked = target_directory().join("servers");
        if !unpacked.exists() {
            run_script("fetch-servers", &unpacked);
        }
        let directory = tempfile::tempdir().unwrap();
        let (uid, gid) =
            if getuid().is_root() { (NOBODY, NOBODY) } else { (getuid().as_raw(), getgid().as_raw()) };
        let root = directory.path();
        succeed(Command::new("cp").arg("-RT").arg(&unpacked).arg(root));
        fs::write(root.join("passwd"), format!("agent:x:{uid}:{gid}::{}:/bin/sh\n", root.display())).unwrap();
        fs::write(root.join("group"), format!("agent:x:{gid}:\n")).unwrap();
        succeed(Command::new("chown").args(["-hR", &format!("{uid}:{gid}")]).arg(root));
        Self { directory, uid, gid, running: Vec::new() }
    }

    /// A shell script that runs as the servers' user, in their directory.
    fn shell(&self, script: &str) -> Command {
        let root = self.directory.path();
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(root).uid(self.uid).gid(self.gid).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", root);
        command.env("LD_LIBRARY_PATH", std::env::join_paths(LIBRARIES.map(|path| root.join(path))).unwrap());
        command
    }

    /// The same, for a program that looks its user up.
    fn shell_with_account(&self, script: &str) -> Command {
        let root = self.directory.path();
        let mut command = self.shell(script);
        command.env("LD_PRELOAD", "libnss_wrapper.so");
        command.env("NSS_WRAPPER_PASSWD", root.join("passwd")).env("NSS_WRAPPER_GROUP", root.join("group"));
        command
    }

    /// Starts a server that is to listen on `$PORT`, and returns that port once its log says `ready`.
    fn start(&mut self, mut command: Command, ready: &str) -> u16 {
        let port = free_port();
        let log_path = self.directory.path().join(format!("{port}.log"));
        let log = fs::File::create(&log_path).unwrap();
        command.env("PORT", port.to_string()).stdout(log.try_clone().unwrap()).stderr(log);
        self.running.push(command.spawn().unwrap());
        let server = self.running.last_mut().unwrap();
        eventually("a server is ready", || {
            let said = fs::read_to_string(&log_path).unwrap();
            assert!(server.try_wait().unwrap().is_none(), "{command:?} ended: {said}");
            said.contains(ready)
        });
        port
    }

    pub fn start_postgresql(&mut self) -> u16 {
        let programs = "$HOME/usr/lib/postgresql/*/bin";
        succeed(&mut self.shell_with_account(&format!("{programs}/initdb --no-sync --auth trust -D data")));
        let server = format!("exec {programs}/postgres -D data -F -h 127.0.0.1 -p $PORT -k '' -c jit=off");
        self.start(self.shell_with_account(&server), "ready to accept connections")
    }

    pub fn start_redis(&mut self) -> u16 {
        let server = "exec usr/bin/redis-server --bind 127.0.0.1 --port $PORT --save ''";
        self.start(self.shell(server), "Ready to accept connections")
    }

    pub fn start_git_over_ssh(&mut self) -> GitOverSsh {
        succeed(&mut self.shell_with_account(
            "for key in host client; do usr/bin/ssh-keygen -q -t ed25519 -N '' -C $key -f $key; done
             git init -q -b main work; echo hello > work/greeting; git -C work add greeting
             git -C work -c user.name=Agent -c user.email=agent@example.com commit -qm Greet
             git clone -q --bare work repository.git",
        ));
        let port = self.run_sshd("127.0.0.1", "UNUSED=");
        let root = self.directory.path();
        GitOverSsh { port, path: root.join("repository.git"), private_key: root.join("client") }
    }

    /// An SSH server whose sessions get `variables`. It returns its port, and the key of its user `agent`.
    pub fn start_sshd(&mut self, address: &str, variables: &str) -> (u16, PathBuf) {
        succeed(&mut self.shell_with_account(
            "for key in host client; do $HOME/usr/bin/ssh-keygen -q -t ed25519 -N '' -f $key; done",
        ));
        (self.run_sshd(address, variables), self.directory.path().join("client"))
    }

    fn run_sshd(&mut self, address: &str, variables: &str) -> u16 {
        // Since OpenSSH 9.8 the server is several programs, and it must be told where the others are.
        let server = "
            for part in Session:session Auth:auth; do
                program=$HOME/usr/lib/openssh/sshd-${part#*:}
                if [ -e $program ]; then set -- \"$@\" -o Sshd${part%:*}Path=$program; fi
            done
            exec $HOME/usr/sbin/sshd -D -e -f /dev/null -h $HOME/host -o ListenAddress=$ADDRESS:$PORT -o \"SetEnv $VARIABLES\" \"$@\" \
                -o AuthorizedKeysFile=$HOME/client.pub -o StrictModes=no -o PidFile=none -o UseDNS=no \
                -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no -o DisableForwarding=yes";
        let mut shell = self.shell_with_account(server);
        shell.env("ADDRESS", address).env("VARIABLES", variables);
        self.start(shell, "Server listening")
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        for server in &mut self.running {
            if let Ok(None) = server.try_wait() {
                // PostgreSQL ends its other processes on this signal, and does not wait for clients.
                signal(server.id().into(), Signal::INT);
                let _ = server.wait();
            }
        }
    }
}
