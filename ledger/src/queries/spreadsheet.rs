//! Text for a spreadsheet.

/// Text that a spreadsheet does not take for a formula.
pub fn inert(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let is_number = text.parse::<crate::Decimal>().is_ok() && !text.starts_with('+');
    format!("{}{text}", if is_formula && !is_number { "'" } else { "" })
}
