from gnusnode.limits import DAY_S, HOUR_S, SlidingWindow


def test_a_quota_returns_one_period_after_it_was_spent():
    quota = SlidingWindow(100, HOUR_S)
    quota.spend(70, now=0)
    quota.spend(40, now=1800)
    assert [quota.left(now) for now in (1800, 3599, 3600, 5400)] == [-10, -10, 60, 100]


def test_a_quota_holds_for_each_key_and_in_all():
    quota = SlidingWindow(3, DAY_S, per_key=2)
    assert [quota.allows(key, 0) for key in "aaabc"] == [True, True, False, True, False]
    assert quota.allows("a", DAY_S)
