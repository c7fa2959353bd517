//! The command under its own name.

fn main() -> std::process::ExitCode {
    berth_cli::start("berth")
}
