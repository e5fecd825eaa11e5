//! The only way out to the terminal. Whatever a message holds, it prints as harmless text.

use std::fmt::{Display, Write as _};
use std::io::{self, BufWriter, Stdout, Write};

use serde::Serialize;
use serde_json::json;
use tailpost_config::{Time, text};
use tailpost_protocol::{Code, Error, Result};

use crate::hints;

/// The width that listings are laid out for.
pub const COLUMNS: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
    Envelope,
}

/// Prints one line of text.
macro_rules! say {
    ($out:expr, $($text:tt)*) => { $out.line(format_args!($($text)*)) };
}
pub(crate) use say;

pub struct Printer {
    format: Format,
    stdout: BufWriter<Stdout>,
    /// The first write that failed.
    broken: Option<io::Error>,
    /// An envelope's data, held back until it is known whether the command succeeds.
    data: Option<Box<serde_json::value::RawValue>>,
    /// How many rows of a list have been printed, while one is open.
    rows: Option<usize>,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, stdout: BufWriter::new(io::stdout()), broken: None, data: None, rows: None }
    }

    pub fn is_text(&self) -> bool {
        self.format == Format::Text
    }

    /// Prints a command's result: `data` for programs, or what `describe` says for people.
    pub fn result<T: Serialize + ?Sized>(&mut self, data: &T, describe: impl FnOnce(&mut Self, &T)) {
        match self.format {
            Format::Text => describe(self, data),
            Format::Json => self.write(format_args!("{}\n", safe_json(data))),
            Format::Envelope => self.data = serde_json::value::to_raw_value(data).ok(),
        }
    }

    /// Prints one row of a list that may be too long to hold. Gives `false` once nobody is reading.
    pub fn row<T: Serialize>(&mut self, data: &T, describe: impl FnOnce(&mut Self, &T)) -> bool {
        let rows = self.rows.unwrap_or(0);
        match self.format {
            Format::Text => describe(self, data),
            _ if rows > 0 => self.write(format_args!(",\n{}", safe_json(data))),
            Format::Json => self.write(format_args!("[{}", safe_json(data))),
            Format::Envelope => self.write(format_args!("{{\"data\":[{}", safe_json(data))),
        }
        self.rows = Some(rows + 1);
        self.broken.is_none()
    }

    /// Prints one line of JSON of a stream, at once. Gives `false` once nobody is reading.
    pub fn event(&mut self, data: &impl Serialize) -> bool {
        match self.format {
            Format::Envelope => self.write(format_args!("{{\"ok\":true,\"data\":{}}}\n", safe_json(data))),
            Format::Text | Format::Json => self.write(format_args!("{}\n", safe_json(data))),
        }
        self.flush()
    }

    /// Ends a list, and says `if_empty` if it had no rows.
    pub fn end_rows(&mut self, if_empty: &str) {
        if self.rows.is_none() {
            self.result(&[(); 0], |_, _| note(if_empty));
        }
    }

    pub fn line(&mut self, line: impl Display) {
        self.write(format_args!("{}\n", text::printable(line.to_string().trim_end_matches(' '))));
    }

    /// A labelled line.
    pub fn field(&mut self, label: &str, value: impl Display) {
        self.wrapped(&format!("{label:<10} "), "           ", &value);
    }

    /// A sentence or two.
    pub fn prose(&mut self, words: impl Display) {
        self.wrapped("", "  ", &words);
    }

    fn wrapped(&mut self, first: &str, rest: &str, words: &dyn Display) {
        let width = console::Term::stdout().size_checked().map(|(_, columns)| columns.into());
        for line in &fold(first, rest, words, width) {
            self.line(line);
        }
    }

    /// Someone's text, set off so that none of its lines can pass for one of ours.
    pub fn quote(&mut self, body: &str) {
        for line in body.lines() {
            say!(self, "| {}", line.replace('\t', "    "));
        }
    }

    /// A result that a script may be reading: as it is, unless a terminal would obey some of it.
    pub fn verbatim(&mut self, body: &str) {
        if body.contains(|c| text::is_active(c) && !"\n\t".contains(c)) {
            for line in body.lines() {
                self.line(line.replace('\t', "    "));
            }
        } else {
            self.write(format_args!(
                "{body}{}",
                if body.ends_with('\n') || body.is_empty() { "" } else { "\n" }
            ));
        }
    }

    /// Gives `false` once nobody is reading.
    pub fn flush(&mut self) -> bool {
        self.broken = self.broken.take().or_else(|| self.stdout.flush().err());
        self.broken.is_none()
    }

    /// Ends the output, and gives the code of the failure, if there was one.
    pub fn finish(mut self, result: Result<()>) -> Option<Code> {
        let mut error = result.err();
        let data = self.data.take();
        match (self.format, self.rows, &error) {
            (Format::Json, Some(_), _) => self.write("]\n"),
            (Format::Envelope, Some(_), None) => self.write("],\"ok\":true}\n"),
            (Format::Envelope, Some(_), Some(error)) => {
                self.write(format_args!(
                    "],\"ok\":false,\"error\":{}}}\n",
                    safe_json(&error.to_json(hints::words))
                ));
            }
            (Format::Envelope, None, None) => {
                self.write(format_args!("{{\"ok\":true,\"data\":{}}}\n", safe_json(&data)))
            }
            (Format::Envelope, None, Some(error)) => {
                // A failure after a message was stored must still give its id.
                let error = data.map_or_else(|| error.clone(), |data| error.clone().details(data));
                self.write(format_args!(
                    "{}\n",
                    safe_json(&json!({"ok": false, "error": error.to_json(hints::words)}))
                ));
            }
            (Format::Text | Format::Json, ..) => {}
        }
        self.flush();
        // A reader that has seen enough, such as `head`, is no failure.
        if let Some(broken) = self.broken.take().filter(|broken| broken.kind() != io::ErrorKind::BrokenPipe) {
            error.get_or_insert(Code::OutputFailed.because(format!("cannot write the output: {broken}")));
        }
        if self.format != Format::Envelope
            && let Some(error) = &error
        {
            complain("error", error);
        }
        error.map(|error| error.code)
    }

    fn write(&mut self, output: impl Display) {
        self.broken = self.broken.take().or_else(|| write!(self.stdout, "{output}").err());
    }
}

/// A remark for whoever is watching, kept out of the data.
pub fn note(line: impl Display) {
    let width = console::Term::stderr().size_checked().map(|(_, columns)| columns.into());
    let _ = writeln!(io::stderr(), "{}", fold("", "  ", &line, width).join("\n"));
}

/// Breaks between words at a terminal's width. For a pipe it stays one line, which `grep` needs.
fn fold(first: &str, rest: &str, words: &dyn Display, width: Option<usize>) -> Vec<String> {
    let words = text::printable(&words.to_string()).into_owned();
    let Some(width) = width else { return vec![format!("{first}{words}")] };
    let layout =
        textwrap::Options::new(width).initial_indent(first).subsequent_indent(rest).break_words(false);
    textwrap::wrap(&words, layout.word_splitter(textwrap::WordSplitter::NoHyphenation))
        .into_iter()
        .map(Into::into)
        .collect()
}

pub fn complain(severity: &str, error: &Error) {
    note(format_args!("{severity}: {error}"));
    if let Some(hint) = &error.hint {
        note(format_args!("hint: {}", hints::words(hint)));
    }
}

/// JSON with every character that a terminal would obey written as an escape.
pub fn safe_json<T: Serialize + ?Sized>(data: &T) -> String {
    let json = serde_json::to_string(data).expect("our data has only string keys");
    if !json.contains(text::is_active) {
        return json;
    }
    json.chars().fold(String::with_capacity(json.len() + 16), |mut safe, c| {
        let _ = if text::is_active(c) { write!(safe, "\\u{:04x}", u32::from(c)) } else { safe.write_char(c) };
        safe
    })
}

/// A moment on this machine's clock.
pub fn local(at: Time) -> String {
    jiff::tz::TimeZone::system().to_datetime(at.timestamp()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// The start of a text, on one line of at most `width` columns.
pub fn preview(body: &str, width: usize) -> String {
    let start = text::prefix(body.trim(), 2 * width).split_whitespace().collect::<Vec<_>>().join(" ");
    console::truncate_str(&text::printable(&start), width, "...").into()
}
