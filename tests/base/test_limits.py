from gnusnode.base.limits import DAY_S, HOUR_S, Backoff, SlidingWindow


def test_a_quota_returns_one_period_after_it_was_spent():
    quota = SlidingWindow(100, HOUR_S)
    quota.spend(70, now=0)
    quota.spend(40, now=1800)
    assert [quota.left(now) for now in (1800, 3599, 3600, 5400)] == [-10, -10, 60, 100]


def test_a_quota_holds_for_each_key_and_in_all():
    quota = SlidingWindow(3, DAY_S, per_key=2)
    assert [quota.allows(key, 0) for key in "aaabc"] == [True, True, False, True, False]
    assert quota.allows("a", DAY_S)


def test_a_backoff_doubles_up_to_its_last_wait_until_it_is_reset():
    backoff = Backoff(0.5, 3)
    assert [backoff.next_s() for _ in range(5)] == [0.5, 1, 2, 3, 3]
    backoff.reset()
    assert (backoff.tries, backoff.next_s()) == (0, 0.5)
