//! Bounds on a length or a place, in four bytes.

/// The greatest number stands for any greater one too.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub least: u16,
    pub most: u16,
}

/// No bounds, before they are narrowed to [`Bounds`].
pub const UNBOUNDED: (u64, u64) = (0, u64::MAX);

#[inline]
fn narrow(number: u64) -> u16 {
    number.min(u16::MAX.into()) as u16
}

impl Bounds {
    pub fn new((least, most): (u64, u64)) -> Self {
        Self { least: narrow(least), most: narrow(most) }
    }

    #[inline]
    pub fn allow(self, number: usize) -> bool {
        (self.least..=self.most).contains(&narrow(number as u64))
    }
}
