"""Clears memory without touching it."""

import mmap

from ..calls import Zeros
from .language import invoke, reader, routine

_read_zeros = reader(Zeros)
_PAGE, _DONT_NEED = mmap.PAGESIZE, mmap.MADV_DONTNEED


@routine
def zeros(call: int, task: int, scratch: int) -> None:
    """Linux takes the whole pages back, and gives a clear one wherever one is next touched."""
    p = _read_zeros(call)
    before = min(-p.out % _PAGE, p.size)
    whole = (p.size - before) // _PAGE * _PAGE
    if invoke("madvise", (p.out + before, whole, _DONT_NEED)) & 1:
        whole = 0
    invoke("memset", (p.out, 0, before))
    invoke("memset", (p.out + before + whole, 0, p.size - before - whole))
