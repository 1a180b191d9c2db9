//! The `tidewell` binary.

/// Arrow buffers are made on one worker and freed on another, which the system allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tidewell::command_line::main()
}
