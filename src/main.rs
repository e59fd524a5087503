/// Most of what the operator allocates is small and short-lived, where this is quicker than the C library.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    spillway::main()
}
