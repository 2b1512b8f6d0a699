//! How a test is judged and scheduled, in CTest's terms. See cmake-properties(7).

use regex::bytes::Regex;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, Default)]
pub struct Properties {
    pub will_fail: bool,
    pub pass_patterns: Vec<Regex>,
    pub fail_patterns: Vec<Regex>,
    pub skip_patterns: Vec<Regex>,
    pub skip_code: Option<i32>,
    pub timeout: Option<Duration>,
    /// The project's limit, for a test that has none of its own and was given none.
    pub default_timeout: Option<Duration>,
    pub after_match: Option<LimitAfterMatch>,
    pub required_files: Vec<PathBuf>,
    pub run_serial: bool,
    pub locks: Vec<String>,
    pub labels: Vec<String>,
    /// The names of tests that go first if they run at all.
    pub after: Vec<String>,
    pub sets_up: Vec<String>,
    pub requires: Vec<String>,
    pub cleans_up: Vec<String>,
}

/// `TIMEOUT_AFTER_MATCH`: a new time limit, counted from when the output first matches.
#[derive(Clone, Debug)]
pub struct LimitAfterMatch {
    pub patterns: Vec<Regex>,
    pub limit: Duration,
}

impl LimitAfterMatch {
    /// Whether `output` matches, now that it has grown from `searched` bytes.
    pub fn starts(&self, output: &[u8], searched: usize) -> bool {
        const LONGEST_MATCH: usize = 1 << 16;
        self.patterns.iter().any(|pattern| pattern.is_match_at(output, searched.saturating_sub(LONGEST_MATCH)))
    }
}

impl Properties {
    /// All that decides a verdict, as text to digest.
    pub(crate) fn verdict_rules(&self) -> String {
        let patterns = [&self.pass_patterns, &self.fail_patterns, &self.skip_patterns]
            .map(|list| list.iter().map(Regex::as_str).collect::<Vec<_>>());
        format!(
            "{:?}",
            (
                self.will_fail,
                patterns,
                self.skip_code,
                self.timeout.or(self.default_timeout),
                &self.after_match,
                &self.required_files,
                &self.requires,
                &self.after
            )
        )
    }

    /// Whether the output has a say in the verdict, and so has to be kept whole.
    pub fn reads_output(&self) -> bool {
        !(self.pass_patterns.is_empty() && self.fail_patterns.is_empty() && self.skip_patterns.is_empty())
            || self.after_match.is_some()
    }

    /// Whether a pass can be told from the exit code alone.
    pub fn is_judged_by_code(&self) -> bool {
        self.pass_patterns.is_empty() && self.fail_patterns.is_empty()
    }

    pub fn has_fixtures(&self) -> bool {
        !(self.sets_up.is_empty() && self.requires.is_empty() && self.cleans_up.is_empty())
    }

    /// Whether the program's cases can run apart and mean the same.
    pub(crate) fn allows_splitting(&self) -> bool {
        !self.will_fail
            && self.after_match.is_none()
            && self.pass_patterns.is_empty()
            && self.sets_up.is_empty()
            && self.cleans_up.is_empty()
    }

    pub(crate) fn judge(&self, code: Option<i32>, output: &[u8]) -> Result<(), Option<String>> {
        // A crash fails whatever the properties say.
        let code = code.ok_or(None)?;
        let output = if self.reads_output() { as_ctest_keeps(output) } else { Vec::new() };
        let found = |patterns: &[Regex]| patterns.iter().any(|pattern| pattern.is_match(&output));
        if self.skip_code == Some(code) || found(&self.skip_patterns) {
            return Ok(());
        }
        let verdict = if found(&self.fail_patterns) {
            Err(Some("its output matches FAIL_REGULAR_EXPRESSION".into()))
        } else if self.pass_patterns.is_empty() {
            if code == 0 { Ok(()) } else { Err(None) }
        } else if found(&self.pass_patterns) {
            Ok(())
        } else {
            Err(Some("its output does not match PASS_REGULAR_EXPRESSION".into()))
        };
        match (self.will_fail, verdict) {
            (false, verdict) => verdict,
            (true, Ok(())) => Err(Some("it succeeded, but has WILL_FAIL".into())),
            (true, Err(_)) => Ok(()),
        }
    }
}

/// CTest gathers output by lines, and ends each with a bare line feed.
fn as_ctest_keeps(output: &[u8]) -> Vec<u8> {
    let lines = output.split_inclusive(|&byte| byte == b'\n');
    let bare = lines.map(|line| line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line));
    bare.flat_map(|line| [line, b"\n"]).flatten().copied().collect()
}

/// Compiles one of CMake's regular expressions, in which a backslash only quotes, braces are ordinary, and a dot
/// matches a line break.
pub(crate) fn cmake_regex(pattern: &str) -> Result<Regex, regex::Error> {
    let mut translated = String::from("(?s-u)");
    let literal = |byte: u8| format!("\\x{byte:02x}");
    let mut bytes = pattern.bytes().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => translated.extend(bytes.next().map(literal)),
            b'[' => {
                translated.push('[');
                translated.extend(bytes.next_if_eq(&b'^').map(char::from));
                translated.extend(bytes.next_if(|&first| first == b']' || first == b'-').map(literal));
                while let Some(member) = bytes.next_if(|&member| member != b']') {
                    let is_range = member == b'-' && bytes.peek() != Some(&b']');
                    translated += &if is_range { "-".into() } else { literal(member) };
                }
                translated.extend(bytes.next().map(char::from));
            }
            b'^' | b'$' | b'.' | b'*' | b'+' | b'?' | b'|' | b'(' | b')' => translated.push(byte.into()),
            _ if byte.is_ascii_alphanumeric() => translated.push(byte.into()),
            _ => translated += &literal(byte),
        }
    }
    Regex::new(&translated)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_mean_to_cmake() {
        let matches = |pattern: &str, text: &str| cmake_regex(pattern).unwrap().is_match(text.as_bytes());
        assert!(matches(r"\[  SKIPPED \]", "[  SKIPPED ] x") && matches("a.*b", "a\nb") && matches("x{2}", "x{2}"));
        assert!(matches(r"[]\a-c]+$", r"]\b") && matches(r"\d", "d") && matches("caf\u{e9}", "caf\u{e9}"));
        assert!(!matches(r"\d", "1") && !matches("^b", "a\nb") && !matches("[^a-]", "a-"));
    }

    #[test]
    fn will_fail_inverts_all_but_a_crash() {
        let properties = Properties { will_fail: true, ..Properties::default() };
        assert!(properties.judge(Some(1), b"").is_ok());
        assert!(properties.judge(Some(0), b"").is_err() && properties.judge(None, b"").is_err());
    }
}
