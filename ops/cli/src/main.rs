use std::process::ExitCode;

fn main() -> ExitCode {
    match berm::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berm: {error:#}");
            ExitCode::FAILURE
        }
    }
}
