"""Which pages of the cache are in use, and which of the others still hold a text's beginning."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

from awq.ops.kv_cache import PAGE_SLOTS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SLOTS)


def page_key(before: bytes, tokens: Iterable[int]) -> bytes:
    """Names a full page by all that decides its keys: its tokens, and the key of the page before."""
    return hashlib.sha256(before + array("i", tokens).tobytes()).digest()


class PagePool:
    """A page is empty, used by some sequences, or kept: used by none, but to be found by its key.

    Only full pages have keys, and nothing writes to those again. Empty pages are given out first, and then the one that
    has been kept longest.
    """

    def __init__(self) -> None:
        self._users: list[int] = []
        self._empty: list[int] = []
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._kept)

    def grow_to(self, size: int) -> None:
        self._empty[:0] = reversed(range(self.size, size))
        self._users += [0] * (size - self.size)

    def take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._kept.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """The page with this key, which gains a user, if there is one."""
        if (page := self._by_key.get(key)) is not None:
            self._users[page] += 1
            self._kept.pop(page, None)
        return page

    def publish(self, page: int, key: bytes) -> None:
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def release(self, pages: array) -> None:
        for page in reversed(pages):  # a text's end is of no use without its beginning, so it is given out sooner
            self._users[page] -= 1
            if self._users[page] == 0 and page in self._keys:
                self._kept[page] = None
            elif self._users[page] == 0:
                self._empty.append(page)
