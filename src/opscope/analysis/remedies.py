"""The fixes for a leak that are the same for tensors and for host memory."""

BOUND_CACHE = "give the cache a small maxsize, or a key that recurs"
BREAK_CYCLE = "break the cycle with `del` or a weakref: only the garbage collector frees it"
KEEP_LESS = "keep only what is read later, clear it, or bound it as with deque(maxlen=...)"
REMOVE_HOOK = "keep the handle that registering returns and call .remove() on it, or register once"
