//! The marks that a flow carries, and the tests that rules make of them.

use crate::config::{Config, ConfigError, Spot, Words};
use crate::model::Path;

/// As many as conntrack's labels have room for, beside the one that says that a flow is offloaded.
const EXTRA_MARKS: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub mark: u32,
    pub extra: [u32; EXTRA_MARKS],
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Masked {
    value: u32,
    mask: u32,
}

impl Masked {
    /// `VALUE` or `VALUE/MASK`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let number = |text: &str| match text.trim().to_ascii_lowercase().split_once('x') {
            Some(("0", digits)) => u32::from_str_radix(digits, 16),
            _ => text.trim().parse(),
        };
        let (value, mask) = text.split_once('/').unwrap_or((text, "0xffffffff"));
        match (number(value), number(mask)) {
            (Ok(value), Ok(mask)) => Self::new(value, mask),
            _ => Err(format!(
                "`{text}` is no mark; write a 32-bit value, or one with a mask such as 0x10/0xf0"
            )),
        }
    }

    fn new(value: u32, mask: u32) -> Result<Self, String> {
        match value & !mask {
            0 => Ok(Self { value, mask }),
            _ => Err(format!("the mark {value:#x} has bits outside its mask {mask:#x}")),
        }
    }

    #[inline]
    pub fn applied_to(self, mark: u32) -> u32 {
        mark & !self.mask | self.value
    }
}

pub(super) struct MarkTest {
    extra: bool,
    any_of: Vec<Masked>,
    none_of: Vec<Masked>,
}

impl MarkTest {
    pub fn parse(words: &Words, extra: bool) -> Result<Self, String> {
        let any_of = words.iter().filter(|word| !word.starts_with('!')).map(Masked::parse);
        let none_of = words.iter().filter_map(|word| word.strip_prefix('!')).map(Masked::parse);
        Ok(Self {
            extra,
            any_of: any_of.collect::<Result<_, _>>()?,
            none_of: none_of.collect::<Result<_, _>>()?,
        })
    }

    pub fn holds(&self, marks: &Marks) -> bool {
        let marks = if self.extra { &marks.extra[..] } else { std::slice::from_ref(&marks.mark) };
        let fits = |wanted: &Masked| marks.iter().any(|mark| mark & wanted.mask == wanted.value);
        (self.any_of.is_empty() || self.any_of.iter().any(fits)) && !self.none_of.iter().any(fits)
    }
}

/// The marks that go with each path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Marking {
    bypassed: Marks,
    dropped: Marks,
    /// The bits of a packet's mark that are xskfw's to set.
    pub mask: u32,
}

impl Marking {
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let bypass = &config.bypass;
        let complain =
            |key: &'static str| move |problem| config.complain(&Spot::section("bypass").key(key), problem);
        let mask = bypass.mask.unwrap_or(bypass.mark | bypass.drop_mark);
        let mut bypassed = Marks {
            mark: Masked::new(bypass.mark, mask).map_err(complain("mark"))?.value,
            ..Marks::default()
        };
        if bypass.extra_marks.iter().count() > EXTRA_MARKS {
            return Err(complain("extra-marks")(format!("a flow has room for {EXTRA_MARKS} extra marks")));
        }
        for (extra, text) in bypassed.extra.iter_mut().zip(bypass.extra_marks.iter()) {
            *extra = Masked::parse(text).map_err(complain("extra-marks"))?.value;
        }
        let mark = Masked::new(bypass.drop_mark, mask).map_err(complain("drop-mark"))?.value;
        Ok(Self { bypassed, dropped: Marks { mark, ..Marks::default() }, mask })
    }

    #[inline]
    pub fn on(&self, path: Path) -> Marks {
        match path {
            Path::Inspect => Marks::default(),
            Path::Drop => self.dropped,
            Path::Local | Path::Kernel | Path::Offload => self.bypassed,
        }
    }
}
