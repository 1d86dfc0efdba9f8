//! A list whose copies share all that they have not changed.
//!
//! Each segment's plan knows every value, but makes few. With plain lists, many segments would
//! take quadratic time and memory.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

const CHUNK: usize = 128;

#[derive(Clone)]
pub(crate) struct Chunked<T> {
    chunks: Vec<Arc<[T]>>,
    len: usize,
    /// The items after the first `len`, which are this copy's alone.
    added: Vec<T>,
}

impl<T: Clone> Chunked<T> {
    pub fn new(items: &[T]) -> Self {
        Self {
            chunks: items.chunks(CHUNK).map(Arc::from).collect(),
            len: items.len(),
            added: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.len + self.added.len()
    }

    pub fn push(&mut self, item: T) {
        self.added.push(item);
    }

    /// A copy without the items that were pushed.
    pub fn first_items(&self) -> Self {
        Self { chunks: self.chunks.clone(), len: self.len, added: Vec::new() }
    }
}

impl<T> Index<usize> for Chunked<T> {
    type Output = T;

    #[inline]
    fn index(&self, at: usize) -> &T {
        if at < self.len {
            &self.chunks[at / CHUNK][at % CHUNK]
        } else {
            &self.added[at - self.len]
        }
    }
}

/// For the first items.
impl<T: Clone> IndexMut<usize> for Chunked<T> {
    #[inline]
    fn index_mut(&mut self, at: usize) -> &mut T {
        &mut Arc::make_mut(&mut self.chunks[at / CHUNK])[at % CHUNK]
    }
}
