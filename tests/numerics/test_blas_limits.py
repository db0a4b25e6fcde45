"""conjmc holds BLAS to one thread while it runs, and leaves it as the user set it."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl
from threadpoolctl import threadpool_limits

import conjmc
from conjmc.numerics import parallel
from tests import route_models


def blas_threads():
    return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}


class Actor:
    """A thread that stays alive, and enters and leaves blocks when told to."""

    def __init__(self):
        self.pool, self.blocks = ThreadPoolExecutor(1), []

    def run(self, function):
        return self.pool.submit(function).result()

    def enter(self, block=parallel.one_blas_thread):
        self.blocks.append(contextlib.ExitStack())
        self.run(lambda: self.blocks[-1].enter_context(block()))

    def leave(self):
        self.run(self.blocks.pop().close)


@pytest.fixture
def actors():
    """Three idle threads, with BLAS at 3 threads and reserved by nobody."""
    parallel._blas()  # loads SciPy's BLAS
    with ThreadPoolExecutor(1) as pool:
        original = pool.submit(threadpool_limits, 3, "blas").result()
    made = [Actor() for _ in range(3)]
    yield made
    for actor in made:
        while actor.blocks:
            actor.leave()
        actor.pool.shutdown()
    with original:
        pass


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_calls_keep_one_thread_until_the_last_leaves(actors, order):
    for actor in actors:
        actor.enter()
    for index in order:
        assert actors[index].run(blas_threads) == {1}
        actors[index].leave()
    assert [actor.run(blas_threads) for actor in actors] == 3 * [{3}]


@pytest.mark.parametrize("running", [False, True])
def test_another_thread_can_set_its_own_limit(actors, running):
    caller, user, _ = actors
    if running:
        caller.enter()
    else:
        caller.run(lambda: conjmc.posterior(route_models.exact()))
    user.enter(lambda: threadpool_limits(2, "blas"))
    caller.enter()
    caller.leave()
    assert user.run(blas_threads) == {2}
    user.leave()
    if running:
        caller.leave()
    assert blas_threads() == {3}


def test_a_users_limit_around_a_call_returns_though_another_call_outlasts_it(actors):
    user, other, _ = actors
    user.enter(lambda: threadpool_limits(2, "blas"))
    user.enter()
    other.enter()
    assert user.run(blas_threads) == {1}
    user.leave()
    other.leave()
    assert user.run(blas_threads) == {2}


@pytest.mark.parametrize("limit", [1, 2])
def test_a_users_limit_that_ends_during_a_call_does_not_come_back(actors, limit):
    caller, user, _ = actors
    user.enter(lambda: threadpool_limits(limit, "blas"))
    caller.enter()
    user.leave()
    caller.leave()
    assert [actor.run(blas_threads) for actor in actors] == 3 * [{3}]


class LikeMKL(threading.local):
    user_api, internal_api, threads = "blas", "mkl", 4

    def get_num_threads(self):
        return self.threads

    def set_num_threads(self, threads):
        self.threads = threads


def test_a_setting_for_each_thread_is_limited_and_restored_in_each(actors, monkeypatch):
    mkl = LikeMKL()
    monkeypatch.setattr(parallel._blas(), "lib_controllers", [mkl])
    assert parallel.in_chunks(lambda _: mkl.get_num_threads(), range(3)) == [1, 1, 1]
    for actor in actors:
        actor.enter()
    for actor in actors:
        assert actor.run(mkl.get_num_threads) == 1
        actor.leave()
        assert actor.run(mkl.get_num_threads) == 4
