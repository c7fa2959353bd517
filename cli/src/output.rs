//! `-o` and `--watch`, for every command that shows something.

use std::{
    collections::BTreeSet,
    io::{Write, stdout},
    time::Duration,
};

use anyhow::Result;
use berth_overview::{Kind, Mirror};
use clap::{Args, ValueEnum};
use console::{Term, truncate_str};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    page::{Page, Tone, tame},
    words,
};

/// The least time between two showings of a watch.
pub const PACE: Duration = Duration::from_millis(500);
/// The most, on a terminal, where ages are kept up to date.
const TICK: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Output {
    /// [default: text]
    #[arg(short = 'o', long = "output", value_enum)]
    format: Option<Format>,
    /// Shows it again whenever it changes.
    #[arg(short, long)]
    pub watch: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Wide,
    Json,
    Yaml,
}

/// Its serialised form is read by programs, so fields are only ever added.
pub trait View: Serialize {
    fn draw(&self, page: &mut Page);

    /// What is said, on standard error, in place of a page with nothing on it.
    fn if_empty(&self) -> Option<String> {
        None
    }
}

pub struct Screen<'a> {
    output: &'a Output,
    last: Option<Value>,
}

impl Output {
    pub fn screen(&self) -> Screen<'_> {
        Screen { output: self, last: None }
    }

    /// Shows a view of a mirror once, or for ever.
    pub async fn follow<V: View>(
        &self,
        mut mirror: Mirror,
        mut view: impl AsyncFnMut(&Mirror) -> Result<V>,
    ) -> Result<()> {
        let mut screen = self.screen();
        loop {
            screen.show(&view(&mirror).await?, &mirror.objects.hidden, mirror.trouble.as_deref())?;
            if !self.watch {
                return Ok(());
            }
            sleep(PACE).await;
            _ = timeout(TICK, mirror.changed()).await;
        }
    }
}

impl Screen<'_> {
    /// A watch draws over a terminal's last page, and elsewhere adds a page when something has changed.
    pub fn show(&mut self, view: &impl View, hidden: &BTreeSet<Kind>, trouble: Option<&str>) -> Result<()> {
        let Output { format, watch } = *self.output;
        let (terminal, is_text) = (Term::stdout(), format.is_none_or(|it| it == Format::Wide));
        let mut data = json!(view);
        if !hidden.is_empty() {
            data["hidden"] = json!(hidden);
        }
        let plurals = Vec::from_iter(hidden.iter().map(|it| it.resource().plural));
        let unseen = (!hidden.is_empty())
            .then(|| format!("You may not see all {}, so some is left out.", words::list(&plurals)));
        let stale = trouble.map(|it| format!("This may be out of date: {it}"));
        let notes = Vec::from_iter([view.if_empty().filter(|_| is_text), unseen, stale].into_iter().flatten());
        let mut page = Page { is_wide: format == Some(Format::Wide), now: Timestamp::now(), lines: Vec::new() };
        if is_text && view.if_empty().is_none() {
            view.draw(&mut page);
        }
        if let Some(size) = terminal.size_checked().filter(|_| watch && is_text && terminal.is_term()) {
            return redraw(page, &notes, size);
        }

        let state = json!([data, notes]);
        let (is_first, is_news) = (self.last.is_none(), self.last.as_ref() != Some(&state));
        self.last = Some(state);
        if is_news {
            let text = match format {
                Some(Format::Json) => format!("{data:#}\n"),
                Some(Format::Yaml) => {
                    format!("{}{}", if watch { "---\n" } else { "" }, serde_saphyr::to_string(&data)?)
                }
                _ => (!is_first)
                    .then_some("")
                    .into_iter()
                    .chain(page.lines.iter().map(|it| &**it))
                    .flat_map(|it| [it, "\n"])
                    .collect(),
            };
            stdout().write_all(text.as_bytes())?;
            notes.iter().for_each(|it| eprintln!("{}", tame(it)));
        }
        Ok(())
    }
}

fn redraw(mut page: Page, notes: &[String], (height, width): (u16, u16)) -> Result<()> {
    let room = usize::from(height).saturating_sub(notes.len() + 2);
    if page.lines.len() > room + 1 {
        let left_out = page.lines.split_off(room).len();
        page.line(Tone::Faint.of(format!("and {left_out} more lines")));
    }
    notes.iter().for_each(|it| page.line(Tone::Warning.of(it)));
    // Each line is erased only after its end, so that nothing flickers.
    let lines =
        page.lines.iter().map(|it| format!("{}\x1b[K\n", truncate_str(it, usize::from(width).saturating_sub(1), "…")));
    write!(stdout(), "\x1b[H{}\x1b[J", String::from_iter(lines))?;
    Ok(stdout().flush()?)
}

#[cfg(test)]
pub fn drawn(view: &impl View, is_wide: bool) -> String {
    let mut page = Page { is_wide, now: crate::testing::now(), lines: Vec::new() };
    view.draw(&mut page);
    console::strip_ansi_codes(&page.lines.join("\n")).into()
}
