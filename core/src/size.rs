//! Sizes as people write them.

use core::{fmt, str::FromStr};

const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

/// A number of bytes.
///
/// Every unit is binary, as in Mooncake's settings: `4g`, `4 GB` and `4GiB` are the same size.
/// A fraction of a byte is dropped.
///
/// ```
/// # use kvferry_core::size::ByteSize;
/// assert_eq!("3.125 GB".parse(), Ok(ByteSize(3_355_443_200)));
/// assert!("-1".parse::<ByteSize>().is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

/// Why a text is no size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SizeError {
    /// It does not start with a decimal number.
    #[error("a size is a number with an optional unit, such as 512MB or 3.5 GiB")]
    Number,
    /// What follows the number is not a unit.
    #[error("the unit must be B, KB, MB, GB or TB (also written K or KiB, in any case)")]
    Unit,
    /// It has a minus sign.
    #[error("a size cannot be negative")]
    Negative,
    /// It does not fit in 64 bits.
    #[error("a size must be below 2^64 bytes")]
    Overflow,
}

impl FromStr for ByteSize {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let text = text.trim();
        if text.starts_with('-') {
            return Err(SizeError::Negative);
        }
        let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
        let number = Decimal::parse(number.trim_end()).ok_or(SizeError::Number)?;
        let unit = parse_unit(unit).ok_or(SizeError::Unit)?;
        number.times(unit).map(Self).ok_or(SizeError::Overflow)
    }
}

/// Prints the size exactly, in the largest unit that divides it.
impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1) {
            power if power == 0 || self.0 == 0 => write!(f, "{} B", self.0),
            power => write!(f, "{} {}iB", self.0 >> (10 * power), UNITS[power]),
        }
    }
}

fn parse_unit(unit: &str) -> Option<u64> {
    let power = UNITS.iter().position(|prefix| {
        let Some((head, tail)) = unit.split_at_checked(prefix.len()) else { return false };
        let tails: &[&str] = if prefix.is_empty() { &["", "b"] } else { &["", "b", "i", "ib"] };
        head.eq_ignore_ascii_case(prefix) && tails.iter().any(|t| tail.eq_ignore_ascii_case(t))
    })?;
    Some(1 << (10 * power))
}

/// A number in the notation of Python's `float`, kept as digits: a float would round large sizes.
struct Decimal<'a> {
    whole: &'a str,
    fraction: &'a str,
    exponent: i16,
}

impl<'a> Decimal<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let text = text.strip_prefix('+').unwrap_or(text);
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let is_digits =
            |group: &str| !group.is_empty() && group.bytes().all(|c| c.is_ascii_digit());
        let is_valid = |part: &str| part.is_empty() || part.split('_').all(is_digits);
        let has_digits = !whole.is_empty() || !fraction.is_empty();
        let exponent = exponent.parse().ok()?;
        (has_digits && is_valid(whole) && is_valid(fraction)).then_some(Self {
            whole,
            fraction,
            exponent,
        })
    }

    /// The product, rounded down.
    fn times(&self, unit: u64) -> Option<u64> {
        let digits =
            |part: &'a str| part.bytes().filter(|&c| c != b'_').map(|c| u64::from(c - b'0'));
        let all = || digits(self.whole).chain(digits(self.fraction));
        let point = i64::try_from(digits(self.whole).count()).ok()? + i64::from(self.exponent);
        let whole_len = usize::try_from(point).unwrap_or(0);
        let zeros_after_point = usize::try_from(-point).unwrap_or(0);

        let whole = (all().chain(core::iter::repeat(0)).take(whole_len))
            .try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add(digit))?;
        // Long multiplication from the last digit: what carries over the point is whole bytes.
        let carry = (all().rev().take(all().count().saturating_sub(whole_len)))
            .chain(core::iter::repeat_n(0, zeros_after_point))
            .fold(0, |carry, digit| (digit * unit + carry) / 10);
        whole.checked_mul(unit)?.checked_add(carry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use alloc::string::ToString;

    #[test]
    fn spellings_that_callers_accept_are_parsed() {
        for (text, bytes) in [
            ("3.125 GB", 3_355_443_200),
            ("16mb", 16 << 20),
            ("4g", 4 << 30),
            (" 1024 ", 1024),
            ("2GiB", 2 << 30),
            ("2Gi", 2 << 30),
            ("1\u{a0}TB\r\n", 1 << 40),
            ("7b", 7),
            ("0", 0),
            (".5k", 512),
            ("5.", 5),
            ("+5", 5),
            ("1e9", 1_000_000_000),
            ("25E-3 kb", 25),
            ("1_000", 1000),
            ("1.9", 1),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text:?}");
        }
    }

    #[test]
    fn bad_sizes_are_refused_with_their_cause() {
        for (texts, error) in [
            (&["", "GB", ".", "1.2.3", "1,5g", "1 2", "_1", "inf", "0x10"][..], SizeError::Number),
            (&["4 gigs", "1ib", "1e", "1é"], SizeError::Unit),
            (&["-1", " -0.5gb"], SizeError::Negative),
            (&["18446744073709551616", "16777216t", "1e30"], SizeError::Overflow),
        ] {
            for text in texts {
                assert_eq!(text.parse::<ByteSize>(), Err(error), "{text:?}");
            }
        }
    }

    #[test]
    fn sizes_print_in_the_largest_exact_unit() {
        for (bytes, text) in
            [(0, "0 B"), (1152, "1152 B"), (3 << 20, "3 MiB"), (1 << 50, "1024 TiB")]
        {
            assert_eq!(ByteSize(bytes).to_string(), text);
        }
    }
}
