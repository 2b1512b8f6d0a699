//! The first place where two versions of an output differ. Numbers may drift by a tolerance, and line ends may change.

use regex::Regex;
use serde_json::Value;
use std::sync::LazyLock;

/// A number, or else a word, so that digits within a name are no number.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?<number>[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|infinity|inf)\b))|[\p{L}_]\w*|.")
        .expect("the pattern is valid")
});

pub fn first(name: &str, old: &[u8], new: &[u8], tolerance: f64) -> Option<String> {
    if old == new {
        return None;
    }
    let text = |bytes| {
        str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).map(|text| text.trim_start_matches('\u{feff}'))
    };
    let Some((old, new)) = text(old).zip(text(new)) else {
        let same = old.iter().zip(new).take_while(|(a, b)| a == b).count();
        return Some(format!("at byte {same}, of {} before and {} now", old.len(), new.len()));
    };
    let json = |text| serde_json::from_str::<Value>(text).ok().filter(|_| name.to_lowercase().ends_with(".json"));
    match json(old).zip(json(new)) {
        Some((old, new)) => in_json(&old, &new, tolerance).map(|(path, what)| format!("at ${path}, {what}")),
        None => in_text(old, new, tolerance),
    }
}

fn is_close(old: &str, new: &str, tolerance: f64) -> bool {
    // Whole numbers can be longer than a float holds.
    if let (Ok(old), Ok(new)) = (old.parse::<i128>(), new.parse::<i128>()) {
        return old.abs_diff(new) as f64 <= tolerance;
    }
    let overflowed = |text: &str, number: f64| number.is_infinite() && text.ends_with(|c: char| c.is_ascii_digit());
    let is_long_whole = |text: &str| text.len() > 38 && text.bytes().all(|byte| byte.is_ascii_digit());
    match (old.parse::<f64>(), new.parse::<f64>()) {
        (Ok(a), Ok(b)) if overflowed(old, a) || overflowed(new, b) || is_long_whole(old) => old == new,
        (Ok(a), Ok(b)) => a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance,
        _ => old == new,
    }
}

fn in_text(old: &str, new: &str, tolerance: f64) -> Option<String> {
    let [old, new] = [old, new].map(|text| text.replace("\r\n", "\n").replace('\r', "\n"));
    for (index, (before, now)) in old.lines().zip(new.lines()).enumerate().filter(|(_, (before, now))| before != now) {
        let (mut old_tokens, mut new_tokens) = (TOKEN.find_iter(before), TOKEN.find_iter(now));
        loop {
            match (old_tokens.next(), new_tokens.next()) {
                (None, None) => break,
                (Some(a), Some(b)) if is_close(a.as_str(), b.as_str(), tolerance) => {}
                (a, b) => {
                    let column = now[..b.map_or(now.len(), |token| token.start())].chars().count() + 1;
                    let [a, b] = [a, b].map(|token| {
                        token.map_or("the line's end".into(), |token| format!("`{:.60}`", token.as_str()))
                    });
                    return Some(format!("at line {}, column {column}, {a} is now {b}", index + 1));
                }
            }
        }
    }
    let (before, now) = (old.lines().count(), new.lines().count());
    (before != now).then(|| format!("at line {}, as it had {before} lines and now has {now}", before.min(now) + 1))
}

/// The path to the first difference, and what that is.
fn in_json(old: &Value, new: &Value, tolerance: f64) -> Option<(String, String)> {
    let within = |step: String, (path, what): (String, String)| (step + &path, what);
    match (old, new) {
        (Value::Number(a), Value::Number(b)) if is_close(&a.to_string(), &b.to_string(), tolerance) => None,
        (Value::Array(a), Value::Array(b)) => {
            let inside = a
                .iter()
                .zip(b)
                .enumerate()
                .find_map(|(index, (a, b))| Some(within(format!("[{index}]"), in_json(a, b, tolerance)?)));
            inside.or_else(|| {
                (a.len() != b.len()).then(|| (String::new(), format!("the length {} is now {}", a.len(), b.len())))
            })
        }
        (Value::Object(a), Value::Object(b)) => a.keys().chain(b.keys()).find_map(|key| {
            let found = match (a.get(key), b.get(key)) {
                (Some(a), Some(b)) => in_json(a, b, tolerance)?,
                (before, _) => {
                    (String::new(), if before.is_some() { "the key is gone" } else { "the key is new" }.to_owned())
                }
            };
            Some(within(format!(".{key}"), found))
        }),
        _ => {
            (old != new).then(|| (String::new(), format!("`{:.60}` is now `{:.60}`", old.to_string(), new.to_string())))
        }
    }
}

#[cfg(test)]
mod tests {
    fn difference(name: &str, old: &str, new: &str) -> Option<String> {
        super::first(name, old.as_bytes(), new.as_bytes(), 1e-6)
    }

    #[test]
    fn small_drifts_and_other_spellings_match() {
        for (old, new) in [
            ("t,v\n0,12345.5\n", "t,v\n0,12345.500000001\n"),
            ("NaN inf -inf 0", "nan Infinity -inf -1e-9"),
            ("caf\u{e9} 1.0\n2\n", "\u{feff}caf\u{e9} 1\r\n2"),
        ] {
            assert_eq!(difference("a.csv", old, new), None, "{old}");
        }
        assert_eq!(difference("a.json", r#"{"a":1,"b":[0.1]}"#, "{\r\n\"b\":[0.100000001], \"a\":1.0}"), None);
    }

    #[test]
    fn a_regression_is_named_by_its_first_place() {
        for (name, old, new, place) in [
            ("a.csv", "t,v\n0,12345.5\n", "t,v\n0,12345.501\n", "at line 2, column 3, `12345.5` is now `12345.501`"),
            ("a.txt", "1.0", "NaN", "at line 1, column 1, `1.0` is now `NaN`"),
            ("a.txt", "inf", "-inf", "at line 1, column 1, `inf` is now `-inf`"),
            ("a.txt", "1e999", "2e999", "at line 1, column 1, `1e999` is now `2e999`"),
            (
                "a.txt",
                "id 9007199254740993",
                "id 9007199254740992",
                "at line 1, column 4, `9007199254740993` is now `9007199254740992`",
            ),
            ("a.csv", "1,2", "1", "at line 1, column 2, `,` is now the line's end"),
            ("a.csv", "1\n2\n", "1\n", "at line 2, as it had 2 lines and now has 1"),
            ("a.json", r#"{"a":[1,2]}"#, r#"{"a":[1,2.001]}"#, "at $.a[1], `2` is now `2.001`"),
            ("a.json", "[1,2]", "[1]", "at $, the length 2 is now 1"),
            ("a.png", "\0 1.0", "\0 1.00", "at byte 5, of 5 before and 6 now"),
        ] {
            assert_eq!(difference(name, old, new).as_deref(), Some(place));
        }
    }
}
