//! `xskfw -T` on policy and NAT settings.

use std::process::Command;

/// What it complains of, or nothing.
fn check(settings: &str, set: &[u8]) -> String {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("x.toml"), settings).unwrap();
    std::fs::write(folder.path().join("set.txt"), set).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_xskfw"))
        .args(["-T", "-c"])
        .arg(folder.path().join("x.toml"))
        .output()
        .unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.success(), complaint.is_empty(), "{complaint}");
    complaint
}

#[test]
fn a_mistake_is_reported_with_its_line() {
    let rule = |keys: &str| {
        format!(
            "[zones]\nlan = 'eth0'\n[[policy.rule]]\nname = 'first'\nport = '20-30'\naction = 'drop'\n[[policy.rule]]\n{keys}"
        )
    };
    let source = |keys: &str| {
        format!("[[nat.source]]\nout = 'eth0'\nto = '192.0.2.0/25'\n[[nat.source]]\nout = 'eth1'\n{keys}")
    };
    let cases = [
        (
            rule("action = 'accept'\nfrom = 'lna'"),
            "x.toml:9: unknown zone `lna`; the nearest in [zones] is `lan`",
        ),
        (
            rule("port = [22, 23]\nfrom = 'lan'\naction = 'accept'"),
            "x.toml:7: this rule is shadowed: `first` on line 3",
        ),
        (rule("from = 'lan'\nin = 'eth1'\naction = 'accept'"), "x.toml:7: this rule can never match"),
        (rule("src = '@bad'\naction = 'drop'"), "x.toml:8: unknown set `bad`"),
        (rule("src = '10.0.0.0/33'\naction = 'drop'"), "x.toml:8: `10.0.0.0/33` is no address"),
        (rule("port = 65536\naction = 'drop'"), "x.toml:8: `65536` is no port"),
        (rule("port = []\naction = 'drop'"), "x.toml:8: an empty list selects nothing"),
        (
            rule("proto = 'tpc'\naction = 'drop'"),
            "x.toml:8: unknown protocol `tpc`; write its number, or a known name such as `tcp`",
        ),
        (rule("port = 80"), "x.toml:7: this rule does nothing"),
        (rule("action = 'allow'"), "x.toml:8: unknown value `allow`"),
        (rule("action = 'accept'\nmax-rate = 'fast'"), "x.toml:9: `fast` is no rate"),
        (rule("set-mark = '0x13/0xf'"), "x.toml:8: the mark 0x13 has bits outside its mask"),
        (
            source("to = '192.0.2.127-192.0.2.200'"),
            "x.toml:6: these addresses overlap those on line 3, at 192.0.2.127",
        ),
        (source("to = '2001:db8::/64'"), "x.toml:6: a pool holds at most 65536 addresses"),
        (
            source("to = '198.51.100.1'\nsrc = '10.0.0.0/16'\ndeterministic = true"),
            "x.toml:4: each address has 65536 subscribers",
        ),
        ("[bypass]\nmask = 1\ndrop-mark = 4".into(), "x.toml:3: the mark 0x4 has bits outside its mask"),
        (source(""), "x.toml:4: this rule needs `to`"),
        (
            "[[nat.static]]\nout = 'a'\ninside = '10.0.0.0/24'\noutside = '192.0.2.0/25'".into(),
            "x.toml:4: `inside` and `outside` must",
        ),
        (
            "[[nat.destination]]\nin = 'a'\nport = '1-5'\nto = '10.0.0.1:1-9'".into(),
            "x.toml:4: to forward to a range",
        ),
    ];
    for (settings, expected) in cases {
        let complaint = check(&settings, b"");
        assert!(complaint.contains(expected), "{expected} is not in {complaint}");
    }
    assert_eq!(check(&rule("port = [22, 31]\naction = 'accept'"), b""), "");
}

#[test]
fn a_set_loads_as_people_save_it() {
    // The second rule is shadowed only if every entry was read.
    let settings = "sets.bad.files = ['set.txt']\npolicy.rule = [{ src = '@bad', action = 'drop' },\n\
                    { src = ['192.0.2.1', '198.51.100.7', '2001:db8::1'], action = 'accept' }]";
    let plain = "192.0.2.1\n198.51.100.0/24\n2001:db8::/32";
    let utf16: Vec<u8> = format!("\u{feff}{plain}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let typed = b"\xef\xbb\xbf# caf\xe9\r\n  192.0.2.1 ; one\r\n\r\n\"198.51.100.1 - 198.51.100.9\",2001:DB8::1,\t\r\n";
    let old_mac = format!("# hosts\n{plain}").replace('\n', "\r");
    for set in [plain.as_bytes(), &utf16, typed, old_mac.as_bytes()] {
        assert!(check(settings, set).contains("x.toml:3: this rule is shadowed"), "{}", check(settings, set));
    }
    assert_eq!(check(settings, b"192.0.2.1"), "");
    assert!(check(settings, b"").contains("a set is empty"));
    assert!(check(settings, b"192.0.2.1\n192.0.2\x1b.300").contains("set.txt:2: `192.0.2\\"));
}

#[test]
fn the_packaged_configuration_is_sound_with_and_without_its_settings() {
    let packaged = include_str!("../packaging/xskfw.toml");
    assert_eq!(check(packaged, b""), "");
    let uncommented =
        packaged.replace("\n#", "\n").replace("/var/lib/suricata/rules/suricata.rules", "set.txt");
    assert_eq!(check(&uncommented, b"alert ip $HOME_NET any -> any any (sid:1;)"), "");
}

#[test]
fn a_nat_rule_that_can_never_match_is_named() {
    let sources = |first, second| {
        check(&format!("nat.source = [{{ out = 'a', {first} }},\n{{ out = 'a', {second} }}]"), b"")
    };
    let [hide, spare] = ["to = 'masquerade'", "dst = '172.16.0.0/12', to = 'none'"];
    assert_eq!(sources(spare, hide), "");
    assert!(
        sources(hide, "src = '10.0.0.0/8', to = 'none'")
            .contains("x.toml:2: this rule is shadowed: the one on line 1")
    );
    assert!(sources(hide, spare).contains("x.toml:2: this rule is shadowed"));
    assert!(
        sources(spare, "src = 'fd00::/8', to = '192.0.2.1'").contains("x.toml:2: this rule can never match")
    );
    let forwards = |second| {
        check(
            &format!(
                "nat.destination = [{{ in = 'a', port = '80-89', to = '10.0.0.1' }},\n{{ {second}, to = '10.0.0.2' }}]"
            ),
            b"",
        )
    };
    assert!(forwards("in = 'a', port = 81").contains("x.toml:2: this rule is shadowed"));
    for second in ["in = 'b', port = 81", "in = 'a', port = 90", "in = 'a', port = 81, dst = '192.0.2.1'"] {
        assert_eq!(forwards(second), "");
    }
}

#[test]
fn a_list_may_be_set_in_brackets_without_quotes() {
    let set = |setting: &str| xskfw::config::load(None, &[setting.into()]).unwrap();
    assert_eq!(set("interfaces=[eth1, eth2]").interfaces, ["eth1", "eth2"]);
}

#[test]
fn any_port_or_icmp_type_leaves_other_protocols_to_later_rules() {
    for key in ["port", "icmp-type"] {
        let rules = format!(
            "policy.rule = [{{ {key} = 'any', action = 'accept' }}, {{ proto = 'gre', action = 'drop' }}]"
        );
        assert_eq!(check(&rules, b""), "");
    }
}
