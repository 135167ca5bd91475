fn main() -> std::process::ExitCode {
    xskfw::cli::main()
}
