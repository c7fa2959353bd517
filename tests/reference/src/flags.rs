//! A program's page: what it and each of its commands say to `--help`.

use std::{collections::BTreeSet, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

pub fn page(program: &Path, name: &str) -> Result<String> {
    section(program, &[name], &BTreeSet::new())
}

/// The flags in `told` are those of the commands above, and are not repeated.
fn section(program: &Path, words: &[&str], told: &BTreeSet<String>) -> Result<String> {
    let title = words.join(" ");
    // The help shows the values of the variables that flags read.
    let output = Command::new(program).args(&words[1..]).arg("--help").env_clear().output();
    let output = output.with_context(|| format!("running {}", program.display()))?;
    ensure!(output.status.success(), "{title} --help: {}", String::from_utf8_lossy(&output.stderr));
    let help = String::from_utf8(output.stdout)?;

    let entries = entries(&help);
    let is_repeated = |entry: &&String| is_flag(entry) && told.contains(&squeeze(entry));
    let new = Vec::from_iter(entries.iter().filter(|it| !is_repeated(it)));
    let is_empty_heading = |index: usize| {
        new[index].trim_end().ends_with(':') && new.get(index + 1).is_none_or(|next| !next.starts_with(' '))
    };
    let body = String::from_iter((0..new.len()).filter(|it| !is_empty_heading(*it)).map(|it| new[it].as_str()));
    let mut text = format!("{} {title}\n\n```text\n{}\n```\n", "#".repeat(words.len()), body.trim_end());

    let told = told.iter().cloned().chain(entries.iter().map(|it| squeeze(it))).collect();
    for command in commands(&help) {
        text += &format!("\n{}", section(program, &[words, &[command]].concat(), &told)?);
    }
    Ok(text)
}

/// A flag or a line at the margin, each with the lines up to the next.
fn entries(help: &str) -> Vec<String> {
    let mut all = Vec::<String>::new();
    for line in help.lines().map(str::trim_end) {
        let starts_one = is_flag(line) || line.starts_with(|it: char| !it.is_whitespace());
        match all.last_mut().filter(|_| !starts_one) {
            Some(last) => *last += &format!("{line}\n"),
            None => all.push(format!("{line}\n")),
        }
    }
    // A heading's own lines, such as the commands, are an entry apart from it.
    let split = |entry: String| match entry.split_once(":\n ") {
        Some((heading, rest)) if !heading.contains('\n') => vec![format!("{heading}:\n"), format!(" {rest}")],
        _ => vec![entry],
    };
    all.into_iter().flat_map(split).collect()
}

fn is_flag(line: &str) -> bool {
    line.starts_with("  -") || line.starts_with("      --")
}

/// Each command aligns its flags in its own way.
fn squeeze(entry: &str) -> String {
    entry.split_whitespace().collect()
}

fn commands(help: &str) -> impl Iterator<Item = &str> {
    let listed = help.lines().skip_while(|it| *it != "Commands:").skip(1).take_while(|it| !it.is_empty());
    listed.filter_map(|it| it.strip_prefix("  ")?.split(' ').next()).filter(|it| !["", "help"].contains(it))
}
