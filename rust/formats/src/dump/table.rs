//! CSV files as their writers leave them, and as spreadsheets save them again.

use ar_core::{Error, Result, bail};
use csv::StringRecord;

/// Spreadsheets choose one by the user's country.
pub(super) const SEPARATORS: [u8; 3] = *b",;\t";

/// The rows that are not blank.
pub(super) fn rows(text: &str, separator: u8) -> impl Iterator<Item = Result<StringRecord>> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).trim(csv::Trim::All).delimiter(separator);
    let records = builder.from_reader(text.as_bytes()).into_records();
    let is_blank = |row: &StringRecord| row.iter().all(str::is_empty);
    records.filter(move |row| !row.as_ref().is_ok_and(is_blank)).map(|row| row.map_err(Error::new))
}

/// A number that may have a decimal comma, or marks between its thousands.
pub(super) fn number(text: &str, separator: u8) -> Result<f64> {
    let digits: String = text.chars().filter(|&c| !c.is_whitespace() && c != '\'').collect();
    let plain = match (digits.rfind(','), digits.rfind('.')) {
        (None, _) => digits,
        (Some(comma), Some(point)) if comma < point => digits.replace(',', ""),
        (Some(comma), None)
            if separator != b';'
                && digits.len() == comma + 4
                && !digits.trim_start_matches('-').starts_with('0') =>
        {
            bail!("{text:?} may have a decimal comma or a thousands mark; save it with neither")
        }
        _ => digits.replace('.', "").replace(',', "."),
    };
    plain.parse().map_err(|_| Error::new(format_args!("given {text:?}, expected a number")))
}

#[cfg(test)]
mod tests {
    use super::number;

    #[test]
    fn numbers_as_spreadsheets_spell_them() {
        for text in ["1234.5", "1,234.5", "1.234,5", "1234,5", "1 234,50", "1,2345E+03"] {
            assert_eq!(number(text, b',').unwrap(), 1234.5, "{text}");
        }
        assert_eq!(
            [number("1,234", b';').unwrap(), number("-0,234", b',').unwrap()],
            [1.234, -0.234]
        );
        assert!(number("1,234", b'\t').is_err() && number("#NAME?", b';').is_err());
    }
}
