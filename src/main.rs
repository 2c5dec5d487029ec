//! Rust's own start-up reads `/proc/self/maps` and gives each thread a second stack, only to put a stack overflow
//! into words. That is a fiftieth of a cold start. With glibc, the standard library works without it.

#![cfg_attr(all(target_env = "gnu", not(test)), no_main)]

// SAFETY: this is the program's only `main`, and C lets it take no arguments.
#[allow(unsafe_code)]
#[cfg(all(target_env = "gnu", not(test)))]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    cordon::main()
}

#[cfg(not(all(target_env = "gnu", not(test))))]
fn main() {
    cordon::main()
}
