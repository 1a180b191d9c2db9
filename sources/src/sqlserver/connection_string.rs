//! Finds settings in a connection string, by the driver's rules. The driver reads them too, but does not show them.

use std::ops::Range;

/// Where a setting stands in its connection string.
pub struct Setting {
    pub whole: Range<usize>,
    /// Within any quotes.
    pub value: Range<usize>,
}

/// The settings that have one of these `keys`, in order.
pub fn settings(text: &str, keys: &[&str]) -> Vec<Setting> {
    let (mut found, mut at) = (Vec::new(), 0);
    while let Some(equals) = text[at..].find('=').map(|length| at + length) {
        let key = text[at..equals].trim_start_matches(|c: char| c == ';' || c.is_whitespace());
        let start = text.len() - text[equals + 1..].trim_start().len();
        let rest = &text[start..];
        let value = match rest.chars().next() {
            Some('{') => start + 1..start + rest.find('}').unwrap_or(rest.len()),
            Some(quote @ ('\'' | '"')) => {
                // A doubled quote stands for itself.
                let inside = rest[1..].replace(&format!("{quote}{quote}"), "..");
                start + 1..start + 1 + inside.find(quote).unwrap_or(inside.len())
            }
            _ => start..start + rest.split(';').next().unwrap_or_default().trim_end().len(),
        };
        at = text[value.end..].find(';').map_or(text.len(), |length| value.end + length);
        if keys.iter().any(|wanted| key.trim_end().eq_ignore_ascii_case(wanted)) {
            found.push(Setting { whole: equals - key.len()..at, value });
        }
    }
    found
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_is_found_however_it_is_quoted() {
        let text = "a='pwd=no;';; PWD = x=y ;pwd='a;''b' ;b=\"\";pwd={;'};pwd=;pwd='open";
        let values = super::settings(text, &["pwd"]).into_iter().map(|setting| &text[setting.value]);
        assert_eq!(Vec::from_iter(values), ["x=y", "a;''b", ";'", "", "open"]);
    }
}
