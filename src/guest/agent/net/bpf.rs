//! The few BPF instructions and system calls that the shortcut needs.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::checked;

/// A register. R0 holds results, R1 to R5 hold arguments and do not survive a call, and R6 and R7 do.
#[derive(Clone, Copy)]
pub enum Register {
    R0 = 0,
    R1 = 1,
    R2 = 2,
    R3 = 3,
    R4 = 4,
    R5 = 5,
    R6 = 6,
    R7 = 7,
    /// The end of the program's stack.
    Frame = 10,
}

/// The kernel's functions that a program may call, by their numbers.
#[derive(Clone, Copy)]
pub enum Helper {
    MapLookup = 1,
    StoreBytes = 9,
    ReplaceIpChecksum = 10,
    ReplaceTcpChecksum = 11,
    Redirect = 23,
    LoadBytes = 26,
}

/// A comparison of R0 with a number, by the opcode of its jump.
#[derive(Clone, Copy)]
pub enum Condition {
    Is = 0x15,
    HasAnyBitOf = 0x45,
    IsNot = 0x55,
}

/// A `struct bpf_insn`.
#[repr(C)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    number: i32,
}

/// A straight-line program for the packets that a route sends. Its only branches leave the packet alone.
#[derive(Default)]
pub struct Program {
    instructions: Vec<Instruction>,
    /// Where the jumps to the end are.
    jumps: Vec<usize>,
}

impl Program {
    fn push(&mut self, opcode: u8, to: Register, from: Register, offset: i16, number: i32) -> &mut Self {
        let registers = (from as u8) << 4 | to as u8;
        self.instructions.push(Instruction { opcode, registers, offset, number });
        self
    }

    pub fn set(&mut self, to: Register, number: i32) -> &mut Self {
        self.push(0xb7, to, Register::R0, 0, number)
    }

    pub fn copy(&mut self, to: Register, from: Register) -> &mut Self {
        self.push(0xbf, to, from, 0, 0)
    }

    pub fn point_at_stack(&mut self, to: Register, offset: i16) -> &mut Self {
        self.copy(to, Register::Frame).push(0x07, to, Register::R0, 0, offset.into())
    }

    pub fn point_at_map(&mut self, to: Register, map: &Map) -> &mut Self {
        // This load takes two instructions, and a source of 1 says that its number is a map's descriptor.
        self.push(0x18, to, Register::R1, 0, map.0.as_raw_fd()).push(0, Register::R0, Register::R0, 0, 0)
    }

    pub fn load_u8(&mut self, to: Register, base: Register, offset: i16) -> &mut Self {
        self.push(0x71, to, base, offset, 0)
    }

    pub fn load_u16(&mut self, to: Register, base: Register, offset: i16) -> &mut Self {
        self.push(0x69, to, base, offset, 0)
    }

    pub fn call(&mut self, helper: Helper) -> &mut Self {
        self.push(0x85, Register::R0, Register::R0, 0, helper as i32)
    }

    /// Lets the packet go its usual way if R0 meets the condition.
    pub fn pass_if_result(&mut self, condition: Condition, number: u8) -> &mut Self {
        self.jumps.push(self.instructions.len());
        self.push(condition as u8, Register::R0, Register::R0, 0, number.into())
    }

    fn exit(&mut self) -> &mut Self {
        self.push(0x95, Register::R0, Register::R0, 0, 0)
    }

    /// Ends the program with R0 as its verdict, and gives it to the kernel.
    pub fn load(mut self) -> io::Result<OwnedFd> {
        const LOAD_PROGRAM: libc::c_int = 5;
        const FOR_ROUTE_TRANSMIT: u32 = 12;
        #[repr(C)]
        struct Load {
            kind: u32,
            count: u32,
            instructions: u64,
            license: u64,
        }
        self.exit();
        for &jump in &self.jumps {
            self.instructions[jump].offset = (self.instructions.len() - jump - 1) as i16;
        }
        self.set(Register::R0, 0).exit();
        let load = Load {
            kind: FOR_ROUTE_TRANSMIT,
            count: self.instructions.len() as u32,
            instructions: self.instructions.as_ptr() as u64,
            license: c"Apache-2.0".as_ptr() as u64,
        };
        // SAFETY: both addresses outlive the call, which only reads them and returns a new descriptor.
        unsafe { Ok(OwnedFd::from_raw_fd(bpf(LOAD_PROGRAM, &load)?)) }
    }
}

/// A hash table that the agent writes and a program reads.
pub struct Map(OwnedFd);

impl Map {
    pub fn new(key_bytes: usize, value_bytes: usize, max_entries: u32) -> io::Result<Self> {
        const CREATE_MAP: libc::c_int = 0;
        const HASH: u32 = 1;
        const ALLOCATE_ON_DEMAND: u32 = 1;
        let create = [HASH, key_bytes as u32, value_bytes as u32, max_entries, ALLOCATE_ON_DEMAND];
        // SAFETY: the arguments are only numbers, and the descriptor is new.
        unsafe { Ok(Self(OwnedFd::from_raw_fd(bpf(CREATE_MAP, &create)?))) }
    }

    /// The key and the value must have the sizes that the map was made for.
    pub fn insert(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        const UPDATE_ELEMENT: libc::c_int = 2;
        let update = [self.0.as_raw_fd() as u64, key.as_ptr() as u64, value.as_ptr() as u64];
        // SAFETY: the kernel only reads from these addresses, and fails if it cannot.
        unsafe { bpf(UPDATE_ELEMENT, &update).map(drop) }
    }

    pub fn remove(&self, key: &[u8]) {
        const DELETE_ELEMENT: libc::c_int = 3;
        // SAFETY: the kernel only reads from this address, and fails if it cannot.
        let _ = unsafe { bpf(DELETE_ELEMENT, &[self.0.as_raw_fd() as u64, key.as_ptr() as u64]) };
    }
}

/// # Safety
///
/// `arguments` must be the start of the `union bpf_attr` for `command`, and name no memory that it writes.
unsafe fn bpf<T>(command: libc::c_int, arguments: &T) -> io::Result<libc::c_int> {
    // SAFETY: the arguments come with their size, and the caller vouches for what they point at.
    checked(
        unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(arguments), size_of::<T>()) } as _
    )
}
