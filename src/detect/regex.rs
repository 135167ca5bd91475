//! PCRE2 patterns, with limits on their work.
//!
//! Loading compiles each pattern for the interpreter, which proves that it is valid and is quick. The
//! first use of a pattern asks a helper thread for machine code, so that neither start-up nor a packet
//! waits for the JIT compiler.
//!
//! Invariants: a `Code` owns a pointer from `pcre2_compile` or `pcre2_code_copy`, and is never written
//! to once it is shared. A `Scratch` owns its three pointers, and one thread uses it at a time.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Instant;

use crossbeam_channel::Sender;
use pcre2_sys::*;

use crate::flow::effort;

/// Backtracking steps that one search may take.
const MATCH_LIMIT: u32 = 1_000_000;
/// The effort of one such step.
const STEP_EFFORT: i64 = 4;
/// PCRE2 does not say how much work a search was, so it is timed. The thread may have been held up, so no
/// more than this is charged for each pair of a starting place and a later byte, or for backtracking.
const PAIR_EFFORT: usize = 2;
const BACKTRACKING_EFFORT: usize = 2_000_000;
const CLOCK_EFFORT: usize = 50;
/// The fewest starting places that are tried in one go.
const MIN_STRIDE: usize = 64;
const HEAP_LIMIT_KIB: u32 = 8 << 10;
const JIT_STACK_BYTES: usize = 8 << 20;
/// Groups past this one cannot be captured.
pub const MAX_GROUPS: u32 = 31;

/// The option that a pattern's trailing letter stands for.
pub fn flag(letter: char) -> Option<u32> {
    Some(match letter {
        'i' => PCRE2_CASELESS,
        's' => PCRE2_DOTALL,
        'm' => PCRE2_MULTILINE,
        'x' => PCRE2_EXTENDED,
        'A' => PCRE2_ANCHORED,
        'E' => PCRE2_DOLLAR_ENDONLY,
        'G' => PCRE2_UNGREEDY,
        _ => return None,
    })
}

static COMPILER: LazyLock<Sender<Arc<Regex>>> = LazyLock::new(|| {
    let (requests, queue) = crossbeam_channel::bounded::<Arc<Regex>>(4096);
    let serve = move || queue.iter().for_each(|regex| _ = regex.compiled());
    // Without the thread every request fails, and the interpreter does the work.
    _ = std::thread::Builder::new().name("regex-jit".into()).spawn(serve);
    requests
});

#[derive(Debug)]
struct Code(NonNull<pcre2_code_8>);

// SAFETY: PCRE2 only reads a compiled pattern while matching or copying it.
unsafe impl Send for Code {}
// SAFETY: as above.
unsafe impl Sync for Code {}

impl Code {
    fn groups_and_options(&self) -> [u32; 2] {
        [PCRE2_INFO_CAPTURECOUNT, PCRE2_INFO_ALLOPTIONS].map(|query| {
            let mut answer = 0u32;
            // SAFETY: each of these queries writes one u32.
            unsafe { pcre2_pattern_info_8(self.0.as_ptr(), query, (&raw mut answer).cast()) };
            answer
        })
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        // SAFETY: the pointer is owned and not used again.
        unsafe { pcre2_code_free_8(self.0.as_ptr()) }
    }
}

#[derive(Debug)]
pub struct Regex {
    pub pattern: Box<[u8]>,
    anchored: bool,
    interpreted: Code,
    /// `None` inside where the machine has no JIT.
    compiled: OnceLock<Option<Code>>,
    requested: AtomicBool,
}

/// A search passed a limit, so its answer is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooCostly;

impl Regex {
    pub fn new(pattern: &[u8], flags: u32) -> Result<Arc<Self>, String> {
        // Started here, the thread does not inherit a worker's CPU.
        LazyLock::force(&COMPILER);
        let (mut error, mut at) = (0, 0);
        // SAFETY: the pattern's pointer and length belong together, and both outputs are writable.
        let code = unsafe {
            pcre2_compile_8(
                pattern.as_ptr(),
                pattern.len(),
                flags | PCRE2_USE_OFFSET_LIMIT,
                &mut error,
                &mut at,
                null_mut(),
            )
        };
        let Some(code) = NonNull::new(code).map(Code) else {
            let mut message = [0; 256];
            // SAFETY: the buffer has the stated length.
            let len = unsafe { pcre2_get_error_message_8(error, message.as_mut_ptr(), message.len()) };
            let message = String::from_utf8_lossy(&message[..usize::try_from(len).unwrap_or(0)]);
            return Err(format!("the regular expression is wrong at offset {at}: {message}"));
        };
        let mut anchored = code.groups_and_options()[1] & PCRE2_ANCHORED != 0;
        // PCRE2 also anchors a leading `.*`, whose matches do not depend on where the data starts.
        if anchored
            && flags & PCRE2_NO_DOTSTAR_ANCHOR == 0
            && pattern.iter().take(12).any(|&byte| byte == b'*')
        {
            anchored = Self::new(pattern, flags | PCRE2_NO_DOTSTAR_ANCHOR)?.anchored;
        }
        Ok(Arc::new(Self {
            pattern: pattern.into(),
            anchored,
            interpreted: code,
            compiled: OnceLock::new(),
            requested: AtomicBool::new(false),
        }))
    }

    pub fn groups(&self) -> u32 {
        self.interpreted.groups_and_options()[0]
    }

    /// Whether it can only match where the search starts.
    pub fn is_anchored(&self) -> bool {
        self.anchored
    }

    pub fn group_named(&self, name: &str) -> Option<u32> {
        let name = CString::new(name).ok()?;
        // SAFETY: the name ends with a zero byte.
        let number =
            unsafe { pcre2_substring_number_from_name_8(self.interpreted.0.as_ptr(), name.as_ptr().cast()) };
        u32::try_from(number).ok()
    }

    fn compiled(&self) -> Option<&Code> {
        let compile = || {
            // SAFETY: copying only reads the original.
            let copy = Code(NonNull::new(unsafe { pcre2_code_copy_8(self.interpreted.0.as_ptr()) })?);
            // SAFETY: the copy is not shared yet.
            (unsafe { pcre2_jit_compile_8(copy.0.as_ptr(), PCRE2_JIT_COMPLETE) } == 0).then_some(copy)
        };
        self.compiled.get_or_init(compile).as_ref()
    }

    /// The first match that starts at or after `from`. Its groups stay in `scratch` until the next search.
    pub fn find(
        self: &Arc<Self>,
        text: &[u8],
        from: usize,
        scratch: &mut Scratch,
    ) -> Result<Option<Range<usize>>, TooCostly> {
        let mut from = from;
        loop {
            // Each starting place can cost a pass over the rest, which PCRE2's own limit does not count.
            let rest = text.len().saturating_sub(from) + 1;
            let affordable = usize::try_from(effort::left()).map_err(|_| TooCostly)? / PAIR_EFFORT / rest;
            let stride = if self.anchored { rest } else { affordable.max(MIN_STRIDE).min(rest) };
            let began = Instant::now();
            let found = self.find_starting(text, from..from + stride, scratch);
            let most = stride.saturating_mul(rest * PAIR_EFFORT).max(BACKTRACKING_EFFORT);
            effort::spend(CLOCK_EFFORT + most.min(began.elapsed().as_nanos() as usize));
            if found != Ok(None) || stride == rest {
                return found;
            }
            from += stride;
        }
    }

    fn find_starting(
        self: &Arc<Self>,
        text: &[u8],
        starts: Range<usize>,
        scratch: &mut Scratch,
    ) -> Result<Option<Range<usize>>, TooCostly> {
        if let Some(Some(code)) = self.compiled.get() {
            return scratch.search(code, text, starts);
        }
        if !self.requested.load(Relaxed) {
            self.requested.store(COMPILER.try_send(self.clone()).is_ok(), Relaxed);
        }
        // The interpreter reaches the limits sooner, and an answer must not depend on timing.
        scratch
            .search(&self.interpreted, text, starts.clone())
            .or_else(|_| scratch.search(self.compiled().ok_or(TooCostly)?, text, starts))
    }
}

/// What one thread needs in order to search.
pub struct Scratch {
    data: NonNull<pcre2_match_data_8>,
    context: NonNull<pcre2_match_context_8>,
    /// Null where the machine has no JIT.
    stack: *mut pcre2_jit_stack_8,
    groups_set: u32,
}

// SAFETY: none of the three is tied to a thread, and all are used through `&mut self`.
unsafe impl Send for Scratch {}

impl Default for Scratch {
    fn default() -> Self {
        // SAFETY: these calls take no pointers but the checked ones that they have just returned.
        unsafe {
            let data = NonNull::new(pcre2_match_data_create_8(MAX_GROUPS + 1, null_mut())).expect("memory");
            let context = NonNull::new(pcre2_match_context_create_8(null_mut())).expect("memory");
            let stack = pcre2_jit_stack_create_8(32 << 10, JIT_STACK_BYTES, null_mut());
            pcre2_set_heap_limit_8(context.as_ptr(), HEAP_LIMIT_KIB);
            pcre2_jit_stack_assign_8(context.as_ptr(), None, stack.cast());
            Self { data, context, stack, groups_set: 0 }
        }
    }
}

impl Scratch {
    fn search(
        &mut self,
        code: &Code,
        text: &[u8],
        starts: Range<usize>,
    ) -> Result<Option<Range<usize>>, TooCostly> {
        let (data, context) = (self.data.as_ptr(), self.context.as_ptr());
        // An empty slice may dangle, and the JIT's vector loads read around their start.
        let text = if text.is_empty() { &b"\0"[..0] } else { text };
        let steps = (effort::left() / STEP_EFFORT).clamp(1, MATCH_LIMIT.into()) as u32;
        // SAFETY: the context is owned, the text's pointer and length belong together, and PCRE2 checks the
        // places against them.
        let status = unsafe {
            pcre2_set_match_limit_8(context, steps);
            pcre2_set_offset_limit_8(
                context,
                if starts.end > text.len() { usize::MAX } else { starts.end - 1 },
            );
            pcre2_match_8(code.0.as_ptr(), text.as_ptr(), text.len(), starts.start, 0, data, context)
        };
        if status == PCRE2_ERROR_MATCHLIMIT && steps < MATCH_LIMIT {
            effort::exhaust();
        }
        self.groups_set = if status == 0 { MAX_GROUPS + 1 } else { u32::try_from(status).unwrap_or(0) };
        match status {
            0.. | PCRE2_ERROR_NOMATCH | PCRE2_ERROR_UTF8_ERR21..=PCRE2_ERROR_UTF8_ERR1 => Ok(self.group(0)),
            _ => Err(TooCostly),
        }
    }

    /// What a group of the last search matched.
    pub fn group(&self, number: u32) -> Option<Range<usize>> {
        if number >= self.groups_set {
            return None;
        }
        // SAFETY: the last search filled `groups_set` pairs of the vector.
        let [start, end] = unsafe {
            pcre2_get_ovector_pointer_8(self.data.as_ptr()).cast::<[usize; 2]>().add(number as usize).read()
        };
        (start != usize::MAX).then_some(start.min(end)..end)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: each pointer is owned and not used again; a null stack is allowed.
        unsafe {
            pcre2_match_data_free_8(self.data.as_ptr());
            pcre2_match_context_free_8(self.context.as_ptr());
            pcre2_jit_stack_free_8(self.stack);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_find_the_same_groups() {
        let regex = Regex::new(br"(?<word>b+)(x)?(c)", flag('i').unwrap()).unwrap();
        let mut scratch = Scratch::default();
        for _ in 0..2 {
            assert_eq!(regex.find(b"abBc", 0, &mut scratch), Ok(Some(1..4)));
            assert_eq!([1, 2, 3, 4].map(|group| scratch.group(group)), [Some(1..3), None, Some(3..4), None]);
            assert_eq!(regex.find(b"", 0, &mut scratch), Ok(None));
            regex.compiled();
        }
        assert_eq!((regex.groups(), regex.group_named("word")), (3, Some(1)));
    }

    #[test]
    fn runaway_backtracking_is_reported() {
        let regex = Regex::new(br"^(a+)+$", 0).unwrap();
        let text = [&[b'a'; 60][..], b"b"].concat();
        assert_eq!(regex.find(&text, 0, &mut Scratch::default()), Err(TooCostly));
    }

    #[test]
    fn a_small_allowance_changes_no_answer_but_ends_a_quadratic_search() {
        let text = [&b"a".repeat(100_000)[..], b"-ab"].concat();
        let find = |pattern: &[u8]| {
            effort::allow(200_000_000);
            Regex::new(pattern, 0).unwrap().find(&text[..], 0, &mut Scratch::default())
        };
        assert_eq!(find(b"(?<=-)a[bc]"), Ok(Some(text.len() - 2..text.len())));
        assert_eq!(find(b"(?=[ab]*+[bc])a"), Err(TooCostly));
        assert!(effort::allow(effort::UNLIMITED) < 0);
    }
}
