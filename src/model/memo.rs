//! Text that many log records share, kept so that it is made once.

use std::borrow::Borrow;

/// Each key has one place, where it displaces whatever was there.
#[derive(Debug)]
pub struct Memo<K, V>(Box<[Option<(K, V)>]>);

const PLACES: usize = 512;

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(std::iter::repeat_with(|| None).take(PLACES).collect())
    }
}

impl<K, V> Memo<K, V> {
    /// `place` must be the same for equal keys.
    #[inline]
    pub fn get<Q>(&mut self, place: usize, key: &Q, make: impl FnOnce() -> V) -> &V
    where
        Q: PartialEq + ToOwned<Owned = K> + ?Sized,
        K: Borrow<Q>,
    {
        let kept = &mut self.0[place % PLACES];
        kept.take_if(|(other, _)| (*other).borrow() != key);
        &kept.get_or_insert_with(|| (key.to_owned(), make())).1
    }
}
