"""XLA's way into the kernels, and the threads that share a kernel's tasks.

The caller works too, and each thread takes the next task that is left. So the caller waits only
for tasks that are under way, never for a thread that another process has pushed off its core.
"""

from ..calls import SCRATCH_BYTES
from ..convention import ARGUMENT, ENTRY, OFFSETS, RESULT, SHARED_AT
from .language import (
    add_to_word,
    cycles,
    helper,
    int32_at,
    invoke,
    routine,
    set_word,
    shared_memory,
    swap_float_mode,
    word_at,
)

_LOCK, _JOB, _UNCLAIMED, _UNFINISHED, _SLEEPERS, _KEY, _METADATA, _TABLE = SHARED_AT.values()
_EXTENSION, _ARGUMENTS, _RESULTS, _DATA, _EXTENSION_TYPE, _ASKED = OFFSETS.values()
_FUTEX, _WAIT, _WAKE = 202, 128, 129
_FLUSHES_DENORMALS = 0x9FC0  # As XLA's own threads do.
# In cycles. Waking a thread takes about as long as this wait for the next kernel.
_AWAKE, _UNTIL_YIELDING = 400_000, 4000


@helper
def _own_scratch() -> int:
    """A page for the call's fields, and then the kernels' scratch memory."""
    key = word_at(shared_memory() + _KEY)
    scratch = invoke("pthread_getspecific", (key,))
    if not scratch:
        scratch = invoke("aligned_alloc", (4096, 4096 + SCRATCH_BYTES))
        invoke("pthread_setspecific", (key, scratch))
    return scratch


@helper
def _take_tasks(shared: int, scratch: int) -> None:
    while word_at(shared + _UNCLAIMED) > 0:
        left = add_to_word(shared + _UNCLAIMED, -1)
        if left > 0:  # The job cannot change until this task is finished.
            kernel, call = word_at(shared + _JOB), word_at(shared + _JOB + 8)
            invoke(kernel, (call, word_at(shared + _JOB + 16) - left, scratch))
            add_to_word(shared + _UNFINISHED, -1)


@routine
def work(_: int) -> None:
    shared, scratch = shared_memory(), _own_scratch() + 4096
    swap_float_mode(_FLUSHES_DENORMALS)
    while shared:  # For ever. Numba needs to see a way out.
        _take_tasks(shared, scratch)
        since = cycles()
        while word_at(shared + _UNCLAIMED) <= 0 and cycles() - since < _AWAKE:
            if cycles() - since > _UNTIL_YIELDING:
                invoke("sched_yield", ())
        seen = word_at(shared + _UNCLAIMED)
        if seen <= 0:
            add_to_word(shared + _SLEEPERS, 1)
            invoke("syscall", (_FUTEX, shared + _UNCLAIMED, _WAIT, seen, 0))
            add_to_word(shared + _SLEEPERS, -1)


@routine
def handle(frame: int) -> int:
    """The first operand holds the kernel's place in the table, its number of tasks, and for each
    field of its call, a kind and a value."""
    shared, extension = shared_memory(), word_at(frame + _EXTENSION)
    if extension and int32_at(extension + _EXTENSION_TYPE) == 1:
        asked, answer = word_at(extension + _ASKED), shared + _METADATA
        invoke("memcpy", (asked + 8, answer + 8, word_at(answer) - 8))
        return 0
    arguments, call = word_at(frame + _ARGUMENTS), _own_scratch()
    header = word_at(word_at(arguments) + _DATA)
    kernel, tasks = word_at(shared + _TABLE + word_at(header)), word_at(header + 8)
    for field in range(word_at(header + 16)):
        kind, value = word_at(header + 24 + 16 * field), word_at(header + 32 + 16 * field)
        if kind == ARGUMENT or kind == RESULT:  # noqa: SIM109
            buffers = arguments if kind == ARGUMENT else word_at(frame + _RESULTS)
            value = word_at(word_at(buffers + 8 * value) + _DATA)
        set_word(call + 8 * field, shared + _TABLE + value if kind == ENTRY else value)

    mode = swap_float_mode(_FLUSHES_DENORMALS)
    if tasks == 1:
        invoke(kernel, (call, 0, call + 4096))
    elif tasks:  # One kernel at a time, since it has all the cores.
        invoke("pthread_mutex_lock", (shared + _LOCK,))
        set_word(shared + _JOB, kernel)
        set_word(shared + _JOB + 8, call)
        set_word(shared + _JOB + 16, tasks)
        set_word(shared + _UNFINISHED, tasks)
        set_word(shared + _UNCLAIMED, tasks)
        if add_to_word(shared + _SLEEPERS, 0):
            invoke("syscall", (_FUTEX, shared + _UNCLAIMED, _WAKE, tasks - 1, 0))
        _take_tasks(shared, call + 4096)
        since = cycles()
        while word_at(shared + _UNFINISHED):
            if cycles() - since > _UNTIL_YIELDING:
                invoke("sched_yield", ())
        invoke("pthread_mutex_unlock", (shared + _LOCK,))
    swap_float_mode(mode)
    return 0
