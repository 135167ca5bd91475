//! Makes a text that a regular expression matches.

use fastrand::Rng;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, Hir, HirKind};

/// Empty if the pattern uses more of PCRE than is understood here.
pub fn sample(pattern: &str, flags: &str, random: &mut Rng) -> Vec<u8> {
    let mut parser =
        ParserBuilder::new().unicode(false).utf8(false).ignore_whitespace(flags.contains('x')).build();
    let mut text = Vec::new();
    if let Ok(hir) = parser.parse(&without_lookarounds(pattern)) {
        write(&hir, random, &mut text);
    }
    text
}

fn without_lookarounds(pattern: &str) -> String {
    let (mut kept, mut depth, mut escaped) = (String::new(), 0, false);
    for (at, letter) in pattern.char_indices() {
        let looks =
            || ["(?=", "(?!", "(?<=", "(?<!", "(?P="].iter().any(|start| pattern[at..].starts_with(start));
        match letter {
            '(' if !escaped && (depth > 0 || looks()) => depth += 1,
            ')' if !escaped && depth > 0 => depth -= 1,
            _ if depth == 0 => kept.push(letter),
            _ => {}
        }
        escaped = letter == '\\' && !escaped;
    }
    kept.replace("\\<", "<").replace("\\>", ">")
}

fn write(hir: &Hir, random: &mut Rng, text: &mut Vec<u8>) {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => {}
        HirKind::Literal(literal) => text.extend(&literal.0),
        HirKind::Class(Class::Bytes(class)) => {
            text.extend(plainest(
                class.iter().flat_map(|range| range.start()..=range.end()).collect(),
                random,
            ));
        }
        HirKind::Class(Class::Unicode(class)) => {
            text.extend(class.iter().take(1).map(|range| range.start() as u8))
        }
        HirKind::Repetition(repetition) => {
            (0..repetition.min).for_each(|_| write(&repetition.sub, random, text))
        }
        HirKind::Capture(capture) => write(&capture.sub, random, text),
        HirKind::Concat(parts) => parts.iter().for_each(|part| write(part, random, text)),
        HirKind::Alternation(choices) => write(&choices[random.usize(..choices.len())], random, text),
    }
}

/// Prefers a byte that no parser treats specially.
fn plainest(bytes: Vec<u8>, random: &mut Rng) -> Option<u8> {
    let rank =
        |byte: &u8| (byte.is_ascii_lowercase(), byte.is_ascii_alphanumeric(), (b' '..=b'~').contains(byte));
    let best = bytes.iter().map(rank).max()?;
    random.choice(bytes.into_iter().filter(|byte| rank(byte) == best).collect::<Vec<_>>())
}
