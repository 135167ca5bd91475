/// Inspection makes and frees small buffers all the time, and the logger frees what workers made. The C library's
/// allocator is slower at the first and takes the worker's lock for the second.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    xskfw::cli::main()
}
