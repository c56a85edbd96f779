from gnusnode.teaching.specialists.card import MAX_RUNS, recurring_runs


def test_shared_structure_is_kept_and_each_answers_own_text_is_not():
    answers = [(1, 2, 3, 4, secret, 5, 6, 7) for secret in (100, 101, 102)]
    assert recurring_runs(answers) == ((1, 2, 3, 4), (5, 6, 7)) * 3


def test_repeats_of_one_answer_are_not_structure():
    assert recurring_runs([(1, 2, 3, 4)] * 9) == ()


def test_the_runs_are_bounded_and_come_from_the_whole_file():
    answers = [(index // 1000, 2, 3, 100 + index) for index in range(2000)]
    runs = recurring_runs(answers)
    assert len(runs) <= MAX_RUNS and set(runs) == {(0, 2, 3), (1, 2, 3)}
