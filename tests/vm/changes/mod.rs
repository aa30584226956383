//! Changing a VM without losing it, sharing data, and working in it over SSH.
