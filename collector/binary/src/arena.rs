//! Memory for the many short lists of one analysis. They lie in the order of their making, and go all at once.

use bumpalo::Bump;
use thread_local::ThreadLocal;

#[derive(Default)]
pub struct Arena(ThreadLocal<Bump>);

impl Arena {
    pub fn keep<T: Copy>(&self, items: &[T]) -> &[T] {
        self.0.get_or_default().alloc_slice_copy(items)
    }
}
