//! The command under the name by which kubectl finds a plugin.

fn main() -> std::process::ExitCode {
    berth_cli::start("kubectl berth")
}
