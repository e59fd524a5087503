fn main() -> std::process::ExitCode {
    spillway::main()
}
