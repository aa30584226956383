//! Programs that reach allowed hosts with no set-up.
