//! Has a stopped thread repeat a system call that its stop interrupted, as Linux would.
//!
//! gVisor fails the call with `EINTR` if it was waiting on a socket, or for the other end of a named pipe. Few
//! programs try again, so a server that waits in `accept` would end at the guest's first sleep.

use std::io;
use std::ptr::null_mut;

use rustix::process::Pid;

use crate::checked;

/// Each of these has done nothing if it fails with `EINTR`, or goes on where it was.
const RESTARTED_CALLS: [libc::c_long; 12] = [
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_creat,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
];
/// The result with which a kernel asks itself to repeat a system call.
const ERESTARTSYS: i64 = 512;

/// It fails if a debugger has the thread, or if the thread has ended.
pub fn restart_interrupted_call(thread: Pid) -> io::Result<()> {
    let thread = thread.as_raw_pid();
    let request = |request, registers: *mut libc::user_regs_struct| {
        // SAFETY: each request here reads or writes at most the one set of registers that it is given.
        checked(unsafe { libc::ptrace(request, thread, null_mut::<libc::c_void>(), registers) } as libc::c_int).map(drop)
    };
    request(libc::PTRACE_SEIZE, null_mut())?;
    let mend = || {
        // SAFETY: zeros are valid for both, which outlive the calls. `WNOWAIT` leaves an exit for the agent's loop.
        let mut registers: libc::user_regs_struct = unsafe {
            let options = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT | libc::__WALL;
            checked(libc::waitid(libc::P_PID, thread as libc::id_t, &mut std::mem::zeroed(), options))?;
            std::mem::zeroed()
        };
        request(libc::PTRACE_GETREGS, &mut registers)?;
        if registers.rax as i64 != -i64::from(libc::EINTR)
            || !RESTARTED_CALLS.contains(&(registers.orig_rax as i64))
        {
            return Ok(());
        }
        registers.rax = -ERESTARTSYS as u64;
        request(libc::PTRACE_SETREGS, &mut registers)
    };
    let mended = mend();
    request(libc::PTRACE_DETACH, null_mut()).and(mended)
}
