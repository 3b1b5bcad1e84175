from crossdock_backends.worker.pages import PagePool, page_key


def cached(pool, keys):
    pages = pool.take([], len(keys))
    for page, key in zip(pages, keys, strict=True):
        pool.publish(page, key)
    pool.release(pages)
    return pages


def test_a_key_depends_on_every_earlier_page():
    assert page_key(page_key(b"", [1]), [3]) != page_key(page_key(b"", [2]), [3])


def test_eviction_eats_the_oldest_prefix_from_its_end():
    pool = PagePool(4)
    old, new = cached(pool, [b"a", b"b"]), cached(pool, [b"c", b"d"])
    pool.take([], 1)
    assert (pool.find([b"a", b"b"]), pool.find([b"c", b"d"])) == (old[:1], new)


def test_a_shared_page_is_free_only_after_its_last_holder():
    pool = PagePool(1)
    pages = cached(pool, [b"a"])
    assert pool.take(pages, 0) == pool.take(pages, 0) == pages
    pool.release(pages)
    assert pool.take([], 1) is None
    pool.release(pages)
    assert pool.take([], 1) == pages
