//! Rewords parse errors in JSON's terms. The parsers' own messages name Rust types.

use std::fmt::Display;

use berm_types::failure::Failure;

/// Messages from Rust's standard parsers, which query values go through, and their replacements.
const PARSE_ERRORS: [(&str, &str); 4] = [
    ("invalid digit found in string", "expected a whole number in this field's range"),
    ("number too large to fit in target type", "the number is too large"),
    ("number too small to fit in target type", "the number is too small"),
    ("provided string was not `true` or `false`", "expected `true` or `false`"),
];

/// Converts a parse error to a failure that names the invalid field.
pub fn to_failure<E: Display>(error: serde_path_to_error::Error<E>) -> Failure {
    let cause = in_plain_words(&error.inner().to_string());
    match error.path().to_string().as_str() {
        "." => Failure::invalid(format!("The request is not valid: {cause}.")),
        field => Failure::invalid(format!("`{field}` is not valid: {cause}.")),
    }
}

fn in_plain_words(message: &str) -> String {
    // Drop the line and column, which refer to a rewritten copy of the body. The field's name is more useful.
    let message = message.rsplit_once(" at line ").map_or(message, |(message, _)| message);
    if let Some((_, plain)) = PARSE_ERRORS.iter().find(|(error, _)| *error == message) {
        return (*plain).into();
    }
    // The message may quote the client's input, so split at the last "expected", which is the parser's.
    let Some((found, expected)) = message.rsplit_once(", expected ") else {
        return if message == "expected value" { "expected a string".into() } else { message.into() };
    };
    let is_integer = matches!(expected, "i16" | "i32" | "i64" | "u8" | "u16" | "u32" | "u64" | "usize");
    let expected = match expected.split(' ').next() {
        _ if is_integer && found.starts_with("invalid value") => "a whole number in this field's range",
        _ if is_integer => "a whole number",
        _ if expected == "a sequence" => "a list",
        _ if expected == "a map" => "an object",
        Some("struct" | "internally") => "an object",
        Some("enum" | "variant" | "string") => "a string",
        _ => expected,
    };
    let found = match found.strip_prefix("invalid type: ").or(found.strip_prefix("invalid value: ")) {
        Some("sequence") => "got a list".into(),
        Some("map") => "got an object".into(),
        Some("unit value") => "got null".into(),
        Some(value) => format!("got {}", value.strip_prefix("floating point ").unwrap_or(value)),
        None if found.starts_with("invalid length") => "got a list".into(),
        None => found.replacen("unknown variant", "unknown value", 1),
    };
    format!("{found}, expected {expected}")
}
