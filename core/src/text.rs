//! Settings as people really write them.

/// `text`, less the space and the pair of quotes that env files pass on.
pub fn unquote(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text).trim()
}
