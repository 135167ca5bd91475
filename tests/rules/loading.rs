//! What loads, what is refused, and what the user is told.

use xskfw::detect::{load, load_text};

use crate::traffic::{Engine, INLINE, datagram, options, settings};

const SOUND: &str = r#"alert udp any any -> any any (msg:"m"; content:"abc"; sid:99;)"#;

fn problems(rules: &str) -> Vec<(String, bool)> {
    let loaded = load_text(format!("{SOUND}\n{rules}").as_bytes(), &settings(&[]), &options(INLINE)).unwrap();
    assert_eq!(loaded.rules.skipped(), loaded.problems.len());
    loaded.problems.iter().map(|problem| (problem.to_string(), problem.blocking)).collect()
}

#[test]
fn files_load_however_they_were_saved() {
    let forms: [&[u8]; 7] = [
        b"# old Mac\ralert udp any any -> any any (content:\"abc\";\xc2\xa0sid:1;)\r",
        b"\xef\xbb\xbfalert udp any any -> any any (content:\"abc\"; sid:1;)\r\n\r\n",
        b"# caf\xe9\n\t alert\tudp  any any  ->  any any(  content : \"abc\" ;sid : 1 ; )  ",
        b"alert udp any any -> any any ( \\\r\n  content:\"abc\"; \\ \n# off; \\\n  sid:1;)\n",
        b"ALERT UDP ANY ANY -> ANY ANY (CONTENT:\"ABC\"; NoCase; Flow:To_Server; SID:1)",
        b"alert udp any any -> any any (msg:\"caf\xe9\"; content:\"c\xe9\"; sid:1;)",
        b"alert udp [ 10.0.0.0/8 , ! 10.1.0.0/16 ] any -> any [ 1:2, 53000 ] (content:\"abc\";; sid:1;)",
    ];
    for form in forms {
        let loaded = load_text(form, &settings(&[]), &options(INLINE)).unwrap();
        assert_eq!(
            Engine::of(&loaded, &[], INLINE).sids(&[datagram(1, b"abc\xe9")]),
            [1],
            "{}",
            form.escape_ascii()
        );
    }
}

#[test]
fn a_folder_or_a_glob_loads_each_file_once() {
    let folder = tempfile::tempdir().unwrap();
    for (name, sid) in [("a.rules", "1"), ("b.rules", "2"), ("notes.txt", "3")] {
        std::fs::write(folder.path().join(name), SOUND.replace("99", sid)).unwrap();
    }
    let count = |names: &[&str]| {
        let mut config = settings(&[]);
        config.rules.files = Some(names.iter().map(|name| folder.path().join(name)).collect());
        load(&config, &options(INLINE)).map(|loaded| loaded.rules.len() + 100 * loaded.problems.len()).ok()
    };
    assert_eq!(
        [count(&["", "a.rules"]), count(&["*"]), count(&["c*"]), count(&["c"])],
        [Some(2), Some(3), None, None]
    );
}

#[test]
fn a_broken_rule_is_reported_with_its_place_and_cause() {
    let cases = [
        (
            "(conten:\"a\"; sid:1;)",
            "rules:2:31: unknown keyword `conten`; the nearest known one is `content`",
        ),
        (
            "(sid:1; \\\n  http.urii;)",
            "rules:3:3: unknown keyword `http.urii`; the nearest known one is `http.uri`",
        ),
        ("(flow:establised; sid:1;)", "nearest known one is `established`"),
        ("(content:\"a;b\"; sid:1;)", "is written `\\;`"),
        ("(content:\"|4|\"; sid:1;)", "odd number of digits"),
        ("(content:\"abc\"; depth:2; sid:1;)", "2 bytes cannot hold"),
        ("(nocase; sid:1;)", "needs a `content` before it"),
        ("(pcre:\"/(/\"; sid:1;)", "regular expression is wrong"),
        ("(http.uri; sid:1;)", "nothing is matched in `http.uri`"),
        ("(flow:to_client; http.uri; content:\"a\"; sid:1;)", "no direction has"),
        ("(http.uri; content:\"a\"; tls.sni; content:\"a\"; sid:1;)", "another protocol"),
        ("(lua:x.lua; sid:1;)", "Lua scripts are not supported"),
        ("(http.host; dataset:set,d,type string,save ../x; sid:1;)", "cannot be absolute or hold `..`"),
        ("(msg:\"a\";)", "no `sid`"),
        ("(sid:99;)", "sid 99 is used already"),
        ("(sid:1;", "does not end with `)`"),
        ("(\x1b[2J; sid:1;)", "\\u{1b}[2"),
    ];
    for (options, expected) in cases {
        let found = problems(&format!("alert tcp any any -> any any {options}"));
        assert!(matches!(&found[..], [(text, false)] if text.contains(expected)), "{options}: {found:?}");
    }
    let nested = format!("{}1.1.1.1{}", "[".repeat(5000), "]".repeat(5000));
    let headers = [
        ("$HOME_NT any", "rules:2:10: unknown variable `HOME_NT`; the nearest known one is `HOME_NET`"),
        ("any 70000", "not a port"),
        ("!any any", "nothing can match"),
        (&format!("{nested} any"), "nest more than 64 deep"),
    ];
    for (source, expected) in headers {
        let found = problems(&format!("drop tcp {source} -> any any (sid:1;)"));
        assert!(matches!(&found[..], [(text, true)] if text.contains(expected)), "{expected}: {found:?}");
    }
}

#[test]
fn rules_that_depend_on_a_skipped_one_are_skipped_too() {
    let found = problems(
        "alert tcp any any -> any any (lua:x; flowbits:set,a; sid:1;)
        alert tcp any any -> any any (flowbits:isset,a; flowbits:set,b; sid:2;)
        drop tcp any any -> any any (flowbits:isnotset,b; sid:3;)
        alert tcp any any -> any any (flowbits:isset,other; sid:4;)",
    );
    let places: Vec<_> = found.iter().map(|(text, blocking)| (&text[..7], *blocking)).collect();
    assert_eq!(places, [("rules:2", false), ("rules:3", false), ("rules:4", true)]);
}

#[test]
fn a_set_is_refused_if_none_of_its_rules_loads() {
    let outcome = |rules: &str| {
        load_text(rules.as_bytes(), &settings(&[]), &options(INLINE)).map(|loaded| loaded.rules.len())
    };
    assert!(outcome("alert nothing").unwrap_err().to_string().contains("rules:1:"));
    assert_eq!(outcome("# empty\n").unwrap(), 0);
    assert_eq!(outcome("alert tcp any any -> any any (future; requires:version >= 99; sid:1;)").unwrap(), 0);
}

#[test]
fn damaged_rules_never_cause_a_panic() {
    let samples: Vec<_> =
        include_str!("../../rules/starter.rules").lines().filter(|line| line.ends_with(')')).collect();
    let (mut random, mut text) = (fastrand::Rng::with_seed(4), Vec::new());
    for _ in 0..5000 {
        let mut rule = samples[random.usize(..samples.len())].as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..rule.len());
            rule.splice(
                at..=at,
                random.choice(b"\\\"|;:,!()[]$-0 \n\xe9").copied().filter(|_| random.bool()),
            );
        }
        text.extend(rule.iter().chain(b"\n"));
    }
    assert!(load_text(&text, &settings(&[]), &options(INLINE)).unwrap().problems.len() > 1000);
}
