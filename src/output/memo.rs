//! Text that many records share, kept so that it is made once.

/// Each key has one place, where it displaces whatever was there.
#[derive(Debug)]
pub(super) struct Memo<K, V>(Box<[Option<(K, V)>]>);

const PLACES: usize = 512;

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(std::iter::repeat_with(|| None).take(PLACES).collect())
    }
}

impl<K: PartialEq + Clone, V> Memo<K, V> {
    /// `place` must be the same for equal keys.
    #[inline]
    pub fn get(&mut self, place: usize, key: &K, make: impl FnOnce() -> V) -> &V {
        let kept = &mut self.0[place % PLACES];
        kept.take_if(|(other, _)| other != key);
        &kept.get_or_insert_with(|| (key.clone(), make())).1
    }
}
