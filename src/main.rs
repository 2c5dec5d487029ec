fn main() -> std::process::ExitCode {
    cordon::main()
}
