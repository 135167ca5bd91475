//! Tests of an unsigned integer.

/// Holds when `value & mask` lies within `least..=most`, or outside it if `negated`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number {
    pub least: u64,
    pub most: u64,
    pub mask: u64,
    pub negated: bool,
}

impl Number {
    pub const fn between(least: u64, most: u64) -> Self {
        Self { least, most, mask: u64::MAX, negated: false }
    }

    pub const fn exactly(value: u64) -> Self {
        Self::between(value, value)
    }

    pub const fn masked(mask: u64, value: u64) -> Self {
        Self { mask, ..Self::exactly(value) }
    }

    pub const fn negated_if(self, negate: bool) -> Self {
        Self { negated: self.negated != negate, ..self }
    }

    #[inline]
    pub fn holds(&self, value: u64) -> bool {
        (self.least..=self.most).contains(&(value & self.mask)) != self.negated
    }

    /// Bounds outside which it never holds.
    pub fn bounds(&self) -> (u64, u64) {
        if self.negated || self.mask != u64::MAX { (0, u64::MAX) } else { (self.least, self.most) }
    }
}

/// Which values of a list must pass a test.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Among {
    #[default]
    Any,
    All,
    /// Counted from the end if negative.
    Index(i32),
}

impl Among {
    pub fn holds(self, values: &[u64], test: &Number) -> bool {
        match self {
            Self::Any => values.iter().any(|&value| test.holds(value)),
            Self::All => !values.is_empty() && values.iter().all(|&value| test.holds(value)),
            Self::Index(index) => {
                let start = if index < 0 { values.len() } else { 0 };
                let value = start.checked_add_signed(index as isize).and_then(|at| values.get(at));
                value.is_some_and(|&value| test.holds(value))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Less,
    AtMost,
    Equal,
    Unequal,
    AtLeast,
    Greater,
}

impl Comparison {
    pub fn holds<T: PartialOrd>(self, left: T, right: T) -> bool {
        match self {
            Self::Less => left < right,
            Self::AtMost => left <= right,
            Self::Equal => left == right,
            Self::Unequal => left != right,
            Self::AtLeast => left >= right,
            Self::Greater => left > right,
        }
    }
}
