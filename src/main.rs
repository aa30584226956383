fn main() -> std::process::ExitCode {
    torpor::main()
}
