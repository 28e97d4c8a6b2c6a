fn main() -> std::process::ExitCode {
    berm::run()
}
