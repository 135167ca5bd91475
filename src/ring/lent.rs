//! Which frames a driver has been given to receive into.
//!
//! Under zero-copy it is the driver that names each frame it delivers, and one that is named twice would get two
//! holders. igb does that if it runs out of frames.

use super::pool::FOR_ZERO_COPY;

/// A bit for each frame of the UMEM.
#[derive(Default)]
pub(super) struct Lent(Vec<u64>);

/// The word and the bit of the frame that holds this address.
#[inline]
fn place(address: usize) -> (usize, u64) {
    let frame = address / FOR_ZERO_COPY.size as usize;
    (frame / 64, 1 << (frame % 64))
}

impl Lent {
    #[inline]
    pub fn add(&mut self, address: usize) {
        let (word, bit) = place(address);
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= bit;
    }

    /// False if the driver did not have it.
    #[inline]
    pub fn remove(&mut self, address: usize) -> bool {
        let (word, bit) = place(address);
        self.0.get_mut(word).is_some_and(|word| std::mem::replace(word, *word & !bit) & bit != 0)
    }
}

#[test]
fn a_frame_comes_back_once_for_each_time_that_it_is_lent() {
    let (mut lent, frame) = (Lent::default(), |number: usize| number * FOR_ZERO_COPY.size as usize);
    [3, 4, 700].into_iter().for_each(|number| lent.add(frame(number)));
    let came_back = [3, 3, 5, 9000, 700, 4].map(|number| lent.remove(frame(number) + 256));
    assert_eq!(came_back, [true, false, false, false, true, true]);
    lent.add(frame(3));
    assert!(lent.remove(frame(3)));
}
