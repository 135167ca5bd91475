//! A rule while its options are being read.

use std::borrow::Cow;

use super::Environment;
use super::header::Head;
use super::values::Parsed;
use crate::app::Kind;
use crate::detect::rule::{
    Absent, AppKeyword, Check, Condition, Content, Demand, Effect, End, Limit, ProtocolSet, Source, Traits,
    Transform, Transports,
};
use crate::model::{Direction, Signature};

/// A buffer or field that the rule reads.
pub struct Part {
    pub source: Source,
    pub transforms: Vec<Transform>,
    pub side: Option<Direction>,
    pub absent: Absent,
    /// Set where it is tested as a whole, not by steps.
    pub demand: Option<Demand>,
    /// The `base64_decode` step whose result it is.
    pub decoded_by: Option<usize>,
}

impl Part {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            transforms: Vec::new(),
            side: None,
            absent: Absent::Fails,
            demand: None,
            decoded_by: None,
        }
    }
}

/// Where the next check goes.
pub enum Target {
    Payload,
    /// A sticky buffer that has no check yet, and may still gain transforms.
    Named(Part),
    Part(usize),
}

pub struct Draft<'a> {
    pub environment: &'a mut Environment,
    bytewise: bool,
    pub head: Head,
    pub signature: Signature,
    pub priority: Option<u8>,
    pub parts: Vec<Part>,
    /// Each with its part, in the order written.
    pub steps: Vec<(usize, Check)>,
    pub target: Target,
    /// The names of extracted numbers, by slot.
    pub extracted: Vec<String>,
    pub conditions: Vec<Condition>,
    pub effects: Vec<Effect>,
    pub limits: Vec<Limit>,
    pub victim: Option<End>,
    /// It has a keyword that Suricata tests on every packet, even if that always holds.
    pub per_packet: bool,
    pub stores_files: bool,
}

impl<'a> Draft<'a> {
    pub fn new(head: Head, environment: &'a mut Environment, bytewise: bool) -> Self {
        Self {
            environment,
            bytewise,
            head,
            signature: Signature { gid: 1, priority: 3, ..Signature::default() },
            priority: None,
            parts: Vec::new(),
            steps: Vec::new(),
            target: Target::Payload,
            extracted: Vec::new(),
            conditions: Vec::new(),
            effects: Vec::new(),
            limits: Vec::new(),
            victim: None,
            per_packet: false,
            stores_files: false,
        }
    }

    /// The bytes that stood in the file for this part of the rule.
    pub fn bytes<'t>(&self, text: &'t str) -> Cow<'t, [u8]> {
        if self.bytewise { text.chars().map(|c| c as u8).collect() } else { text.as_bytes().into() }
    }

    pub fn require(&mut self, traits: Traits) -> Parsed {
        self.head.requires |= traits;
        let opposites = [
            Traits::TO_SERVER | Traits::TO_CLIENT,
            Traits::ESTABLISHED | Traits::NOT_ESTABLISHED,
            Traits::REBUILT | Traits::NOT_REBUILT,
            Traits::IPV4 | Traits::IPV6,
        ];
        if opposites.iter().any(|&both| self.head.requires.contains(both)) {
            return Err("it contradicts an earlier part of the rule".into());
        }
        Ok(())
    }

    pub fn keep_transports(&mut self, transports: Transports) -> Parsed {
        self.head.transports.keep(transports);
        if self.head.transports.len() == 0 {
            Err("the rule's protocol does not have this".into())
        } else {
            Ok(())
        }
    }

    pub fn keep_protocols(&mut self, protocols: ProtocolSet) -> Parsed {
        self.head.protocols = self.head.protocols & protocols;
        if self.head.protocols == ProtocolSet::NONE {
            return Err("it belongs to another protocol than the rest of the rule".into());
        }
        Ok(())
    }

    /// A part for a field of one of the rule's protocols.
    pub fn field(&mut self, keyword: &'static AppKeyword) -> Parsed<Part> {
        self.keep_protocols(keyword.protocols)?;
        Ok(Part::new(Source::Field(keyword)))
    }

    /// The same for a field that another keyword implies.
    pub fn field_named(&mut self, name: &str) -> Parsed<Part> {
        self.field(AppKeyword::named(name).ok_or_else(|| format!("no protocol has `{name}`"))?)
    }

    /// Naming a buffer again continues it, unless it has many values: each mention may then match another.
    pub fn add_part(&mut self, part: Part) -> usize {
        let has_many = |keyword: &AppKeyword| keyword.field_among(self.head.protocols).kind == Kind::Multi;
        let is_plain = |part: &Part| part.demand.is_none() && part.decoded_by.is_none();
        let continues = |known: &Part| {
            (known.source, &known.transforms, known.side) == (part.source, &part.transforms, part.side)
                && is_plain(known)
                && is_plain(&part)
                && !matches!(part.source, Source::Field(keyword) if has_many(keyword))
        };
        self.parts.iter().position(continues).unwrap_or_else(|| {
            self.parts.push(part);
            self.parts.len() - 1
        })
    }

    /// Leaves the sticky buffer for another target.
    pub fn aim(&mut self, target: Target) -> Parsed {
        match std::mem::replace(&mut self.target, target) {
            Target::Named(Part { source: Source::Field(keyword), .. }) => Err(format!(
                "nothing is matched in `{}`; put a `content` or another test after it",
                keyword.name
            )),
            Target::Named(_) => Err("nothing is matched in a buffer that the rule names".into()),
            _ => Ok(()),
        }
    }

    pub fn is_sticky(&self) -> bool {
        !matches!(self.target, Target::Payload)
    }

    /// The part that checks go to now.
    pub fn current(&mut self) -> usize {
        match std::mem::replace(&mut self.target, Target::Payload) {
            Target::Payload => self.add_part(Part::new(Source::Payload)),
            Target::Named(part) => {
                let index = self.add_part(part);
                self.target = Target::Part(index);
                index
            }
            Target::Part(index) => {
                self.target = Target::Part(index);
                index
            }
        }
    }

    pub fn add(&mut self, check: Check) -> Parsed {
        let part = self.current();
        self.steps.push((part, check));
        Ok(())
    }

    /// Like `add`, but a relative check follows a content that an older modifier has moved.
    pub fn add_following(&mut self, check: Check) -> Parsed {
        match self.steps.iter().rfind(|(_, check)| !matches!(check, Check::Size(_))) {
            Some(&(part, _)) if check.is_relative() && !self.is_sticky() => self.steps.push((part, check)),
            _ => self.add(check)?,
        }
        Ok(())
    }

    /// With the index of its part.
    pub fn last_content(&mut self) -> Parsed<(&mut usize, &mut Content)> {
        let mut steps = self.steps.iter_mut().rev();
        let found =
            steps.find_map(
                |(part, check)| {
                    if let Check::Content(content) = check { Some((part, content)) } else { None }
                },
            );
        found.ok_or_else(|| "it needs a `content` before it".into())
    }
}
