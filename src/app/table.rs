//! How a protocol describes itself to the rule engine.

use super::{Ledger, Record, Transaction, Value};
use crate::model::{Address, Direction, Timestamp};

/// An index into [`Protocol::fields`].
pub type FieldId = u8;
/// One bit for each [`FieldId`].
pub type FieldSet = u64;
/// How far one direction of a transaction has come. Each protocol numbers its own steps.
pub type Progress = u8;
/// The progress of a direction that will not change any more.
pub const COMPLETE: Progress = Progress::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// At most one value.
    Buffer,
    /// Any number of values; a rule needs one that matches.
    Multi,
    /// One value that grows, always shown from its first byte.
    Body,
    /// Any number of integers, which rules may also give by these names, in any letter case.
    Number(&'static [(&'static str, u64)]),
    /// Any number of protocol units as they were on the wire, for `frame:NAME`. The last may be growing.
    Frame,
    /// No keyword names it directly; a [`Predicate`] or the log reads it.
    Hidden,
}

/// Something in a transaction that rules can read.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// The keyword, then its other spellings. Several protocols may have the same.
    pub names: &'static [&'static str],
    /// The older keyword that follows a `content`.
    pub modifier: Option<&'static str>,
    pub kind: Kind,
    /// By direction: the progress from which it is final, or known to be absent. `None` where the
    /// direction never has it. Values may appear earlier.
    pub settled: [Option<Progress>; 2],
    /// Its values belong to files; see [`Value::file`].
    pub per_file: bool,
    /// It is costly, so EVE has it only where a rule reads it or the protocol's own records are on.
    pub in_log: bool,
}

impl Field {
    /// In both directions, and final when they are complete.
    pub(super) const fn new(kind: Kind, names: &'static [&'static str]) -> Self {
        Self { names, modifier: None, kind, settled: [Some(COMPLETE); 2], per_file: false, in_log: false }
    }

    pub(super) const fn request(self) -> Self {
        Self { settled: [self.settled[0], None], ..self }
    }

    pub(super) const fn response(self) -> Self {
        Self { settled: [None, self.settled[1]], ..self }
    }

    pub(super) const fn at(self, progress: Progress) -> Self {
        let request = if self.settled[0].is_some() { Some(progress) } else { None };
        let response = if self.settled[1].is_some() { Some(progress) } else { None };
        Self { settled: [request, response], ..self }
    }

    pub(super) const fn logged(self) -> Self {
        Self { in_log: true, ..self }
    }

    pub(super) const fn or_after_content(self, modifier: &'static str) -> Self {
        Self { modifier: Some(modifier), ..self }
    }

    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn exists(&self, direction: Direction) -> bool {
        self.settled[direction.index()].is_some()
    }
}

/// A compiled [`Predicate`], given a value and the packet's time. One passing value is enough.
pub type Test = Box<dyn Fn(&Value, Timestamp) -> bool + Send + Sync>;

/// A keyword with a syntax of its own, such as `tls.version:1.2` or `fileext:!"pdf"`.
#[derive(Debug)]
pub struct Predicate {
    pub names: &'static [&'static str],
    pub field: FieldId,
    /// Takes the text after the colon as written, with any `!` and quotes; empty if there is none.
    pub compile: fn(&str) -> Result<Test, String>,
}

/// The first bytes of one direction.
pub(super) struct Opening<'a> {
    pub bytes: &'a [u8],
    pub direction: Direction,
    pub tcp: bool,
    pub server_port: u16,
    pub client_port: u16,
    /// The client's, then the server's.
    pub addresses: [Address; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Guess {
    No,
    /// For a datagram: this one is not, but the next may be.
    NeedMore,
    Yes,
    /// It is this protocol, but what the flow calls its client is the server.
    Reversed,
}

impl Opening<'_> {
    pub fn is_from_client(&self) -> bool {
        self.direction == Direction::ToServer
    }

    #[inline]
    pub fn uses_port(&self, ports: &[u16]) -> bool {
        ports.iter().any(|&port| port == self.server_port || port == self.client_port)
    }

    /// The guess for bytes that are recognised, and that only `sender` sends.
    pub fn sent(&self, sender: Direction) -> Guess {
        if self.direction == sender { Guess::Yes } else { Guess::Reversed }
    }

    /// Looks for any of the texts at the start, in any letter case.
    pub fn starts(&self, sender: Direction, texts: &[&str]) -> Guess {
        let mut guess = Guess::No;
        let first = self.bytes.first().map(|first| first | 0x20);
        let may_fit = |text: &&[u8]| first.is_none_or(|first| first == text[0] | 0x20);
        for text in texts.iter().map(|text| text.as_bytes()).filter(may_fit) {
            let shared = text.len().min(self.bytes.len());
            if text[..shared].eq_ignore_ascii_case(&self.bytes[..shared]) {
                if shared == text.len() {
                    return self.sent(sender);
                }
                guess = Guess::NeedMore;
            }
        }
        guess
    }
}

impl Guess {
    pub fn when(recognised: bool) -> Self {
        if recognised { Self::Yes } else { Self::No }
    }

    pub fn or(self, other: Self) -> Self {
        if self == Self::No || self == Self::NeedMore && other != Self::No { other } else { self }
    }
}

pub(super) trait Parser: Send {
    /// Takes stream bytes, or one datagram. Returns how many it used, which is fewer than all only
    /// when it has handed the flow over.
    fn feed(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) -> usize;

    fn gap(&mut self, direction: Direction, len: u64, ledger: &mut Ledger);

    /// The sender will send no more.
    fn close(&mut self, _direction: Direction, _ledger: &mut Ledger) {}

    /// Bytes of memory held.
    fn held(&self) -> usize;

    /// Whether a new parser could take its place.
    fn remembers_nothing(&self) -> bool {
        false
    }
}

pub(super) struct Parsing {
    /// Told whether the flow is TCP.
    pub start: fn(bool) -> Box<dyn Parser>,
    /// It runs even if no rule reads it, since it finds where encryption or another protocol begins.
    pub steers: bool,
    /// One connection carries a whole working day, so it is reassembled past the depth.
    pub endless: bool,
    /// Its messages can hold those of this protocol; see [`Ledger::as_carried`].
    pub carries: Option<&'static Protocol>,
    /// Fills in the protocol's object in an EVE record.
    pub describe: fn(&Transaction, &mut Record),
}

pub struct Protocol {
    /// The name in rules and logs, then other spellings in rules.
    pub names: &'static [&'static str],
    pub tcp: bool,
    pub udp: bool,
    /// The UDP port of its service, which ignores a datagram that it cannot read. So none that a client sends
    /// there may decide on another protocol, and hide those that follow.
    pub(super) port: Option<u16>,
    pub fields: &'static [Field],
    pub predicates: &'static [Predicate],
    pub(super) probe: fn(&Opening) -> Guess,
    pub(super) parsing: Option<Parsing>,
}

impl Protocol {
    pub(super) const fn over_tcp(names: &'static [&'static str], probe: fn(&Opening) -> Guess) -> Self {
        Self { names, tcp: true, udp: false, port: None, fields: &[], predicates: &[], probe, parsing: None }
    }

    pub(super) const fn over_udp(names: &'static [&'static str], probe: fn(&Opening) -> Guess) -> Self {
        Self { tcp: false, udp: true, ..Self::over_tcp(names, probe) }
    }

    pub(super) const fn and_udp(self) -> Self {
        Self { udp: true, ..self }
    }

    /// See [`Self::port`].
    pub(super) const fn served_on(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    pub(super) const fn parsed(
        self,
        fields: &'static [Field],
        start: fn(bool) -> Box<dyn Parser>,
        describe: fn(&Transaction, &mut Record),
    ) -> Self {
        Self {
            fields,
            parsing: Some(Parsing { start, steers: false, endless: false, carries: None, describe }),
            ..self
        }
    }

    /// See [`Parsing::steers`].
    pub(super) const fn steering(mut self) -> Self {
        if let Some(parsing) = &mut self.parsing {
            parsing.steers = true;
        }
        self
    }

    /// See [`Parsing::endless`].
    pub(super) const fn endless(mut self) -> Self {
        if let Some(parsing) = &mut self.parsing {
            parsing.endless = true;
        }
        self
    }

    /// See [`Parsing::carries`].
    pub(super) const fn carrying(mut self, inner: &'static Protocol) -> Self {
        if let Some(parsing) = &mut self.parsing {
            parsing.carries = Some(inner);
        }
        self
    }

    pub(super) const fn with(self, predicates: &'static [Predicate]) -> Self {
        Self { predicates, ..self }
    }

    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    /// Every version of HTTP is `http` in EVE.
    pub fn record_name(&self) -> &'static str {
        if self.names.contains(&"http") { "http" } else { self.name() }
    }

    /// Of its object in an EVE record.
    pub fn object_name(&self) -> std::borrow::Cow<'static, str> {
        let name = self.record_name();
        if name.contains('-') { name.replace('-', "_").into() } else { name.into() }
    }

    /// Whether it has transactions, rather than only being recognised.
    pub fn is_parsed(&self) -> bool {
        self.parsing.is_some()
    }

    /// The field with this keyword or other spelling.
    pub fn field(&self, name: &str) -> Option<FieldId> {
        self.fields.iter().position(|field| field.names.contains(&name)).map(|id| id as FieldId)
    }
}

/// Every parsed protocol's first field: its `app-layer-event`s.
pub(super) const EVENT: FieldId = 0;

/// The number that stands for an event's name.
pub(super) const fn event_code(name: &str) -> u64 {
    let (mut code, mut rest) = (0xcbf2_9ce4_u32, name.as_bytes());
    while let [byte, later @ ..] = rest {
        (code, rest) = ((code ^ *byte as u32).wrapping_mul(0x0100_0193), later);
    }
    code as u64
}

/// Declares a protocol's `FIELDS`, and a [`FieldId`] constant for each.
///
/// Events come first, any other spellings after a `|`. `files` takes the directions that carry them.
/// `shares` takes another protocol's fields, up to the one given, under the same numbers.
macro_rules! fields {
    (events [$($event:literal $(| $alias:literal)*)*]; shares $base:expr, $last:expr; $($id:ident = $field:expr;)+) => {
        pub(super) static FIELDS: &[$crate::app::Field] = &$crate::app::table::splice::<
            { $last as usize + 1 + [$($id),*].len() },
        >($base, &[fields!(@events $($event $(| $alias)*)*), $($field),*]);
        fields!(@numbers $last; $($id)*);
    };
    (events [$($event:literal $(| $alias:literal)*)*]; files $sides:expr; $($rest:tt)*) => {
        fields!(@ [$($event $(| $alias)*)*] [
            $crate::app::file::field($crate::app::file::DATA, $sides),
            $crate::app::file::field($crate::app::file::NAME, $sides),
            $crate::app::file::field($crate::app::file::SIZE, $sides),
            $crate::app::file::field($crate::app::file::MD5, $sides),
            $crate::app::file::field($crate::app::file::SHA1, $sides),
            $crate::app::file::field($crate::app::file::SHA256, $sides),
            $crate::app::file::field($crate::app::file::WHOLE, $sides),
        ] $crate::app::file::WHOLE; $($rest)*);
    };
    (events [$($event:literal $(| $alias:literal)*)*]; $($rest:tt)*) => {
        fields!(@ [$($event $(| $alias)*)*] [] $crate::app::EVENT; $($rest)*);
    };
    (@ [$($event:literal $(| $alias:literal)*)*] [$($shared:expr,)*] $last:expr; $($id:ident = $field:expr;)+) => {
        pub(super) static FIELDS: &[$crate::app::Field] = &[
            fields!(@events $($event $(| $alias)*)*),
            $($shared,)*
            $($field),*
        ];
        fields!(@numbers $last; $($id)*);
    };
    (@events $($event:literal $(| $alias:literal)*)*) => {
        $crate::app::Field::new(
            $crate::app::Kind::Number(&[$(
                ($event, $crate::app::event_code($event)),
                $(($alias, $crate::app::event_code($event)),)*
            )*]),
            &["app-layer-event"],
        )
    };
    (@numbers $last:expr; $($id:ident)+) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Order { $($id),* }
        $(pub(super) const $id: $crate::app::FieldId = $last + 1 + Order::$id as $crate::app::FieldId;)*
    };
}
pub(super) use fields;

/// The events that start `own`, as many further fields of `base` as there is room for, and the rest of `own`.
pub(super) const fn splice<const N: usize>(base: &[Field], own: &[Field]) -> [Field; N] {
    let (mut all, mut id, shared) = ([own[0]; N], 1, N - own.len());
    while id < N {
        all[id] = if id <= shared { base[id] } else { own[id - shared] };
        id += 1;
    }
    all
}

pub(super) const fn buffer(names: &'static [&'static str]) -> Field {
    Field::new(Kind::Buffer, names)
}

pub(super) const fn multi(names: &'static [&'static str]) -> Field {
    Field::new(Kind::Multi, names)
}

pub(super) const fn number(names: &'static [&'static str]) -> Field {
    Field::new(Kind::Number(&[]), names)
}

pub(super) const fn named(names: &'static [&'static str], values: &'static [(&'static str, u64)]) -> Field {
    Field::new(Kind::Number(values), names)
}

pub(super) const fn frame(names: &'static [&'static str]) -> Field {
    Field::new(Kind::Frame, names)
}

pub(super) const fn hidden(names: &'static [&'static str]) -> Field {
    Field::new(Kind::Hidden, names)
}
