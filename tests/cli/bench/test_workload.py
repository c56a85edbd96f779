from gnusnode.cli.bench.workload import choose_cases, primers, prompt_digest
from gnusnode.teaching.examples.example import Example
from tests.support.examples import chat


def test_only_shared_system_prompts_are_primed_and_without_their_questions():
    cases = [Example(q, "f", chat(q, system)) for q, system in zip("xyz", "AAB", strict=True)]
    assert [case.request for case in primers(cases)] == [chat(".", "A", max_tokens=32)]


def test_the_sample_never_measures_what_it_warms_on():
    measured, warming = choose_cases()
    digests = [prompt_digest(case) for case in measured + warming]
    assert len(set(digests)) == len(digests)
