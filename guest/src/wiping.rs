//! Keeps secrets from lingering in the agent's memory, which a fork with memory inherits. The kernel does the
//! same for all memory that is returned to it, because it is booted with `init_on_free`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// More than the deepest calls of the main thread use.
const STACK_BYTES: usize = 256 << 10;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

#[global_allocator]
static ALLOCATOR: WipingAllocator = WipingAllocator;

struct WipingAllocator;

// SAFETY: all memory comes from the system's allocator, and goes back to it with the same layout.
unsafe impl GlobalAlloc for WipingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if IS_ENABLED.load(Relaxed) {
            // SAFETY: the block has this size, and is still allocated.
            unsafe { libc::explicit_bzero(block.cast(), layout.size()) };
        }
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller promises a valid block and size, and the new block is checked before it is written.
        unsafe {
            if !IS_ENABLED.load(Relaxed) {
                return System.realloc(block, layout, new_size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(new_size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(new_size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// From now on, heap memory is zeroed when it is freed. A container has no need of this.
pub fn wipe_freed_memory() {
    IS_ENABLED.store(true, Relaxed);
}

/// Zeroes what earlier calls have left on the stack, below the caller's frame.
#[inline(never)]
pub fn wipe_stack() {
    black_box(&mut [0u8; STACK_BYTES]);
}
