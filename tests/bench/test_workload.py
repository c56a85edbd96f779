from gnusnode.bench import builtin_workload
from gnusnode.bench.workload import is_right, primers, prompt_digest
from gnusnode.examples.example import Example
from tests.support.examples import calling, chat, saying


def test_only_shared_system_prompts_are_primed_and_without_their_questions():
    cases = [Example(q, "f", chat(q, system)) for q, system in zip("xyz", "AAB", strict=True)]
    assert [case.request for case in primers(cases)] == [chat(".", "A", max_tokens=32)]


def test_an_id_may_name_the_right_tool():
    tools = [{"function": {"name": name}} for name in ("play", "play_music")]
    named = Example("toolcall-PlayMusic-7", "f", chat("", tools=tools))
    answers = [calling(play_music={}), calling(play={}), saying("{}")]
    assert [is_right(named, answer) for answer in answers] == [True, False, False]
    assert is_right(Example("toolcall-7", "f", named.request), calling(play={})) is None


def test_a_label_beats_what_the_id_suggests():
    request = chat("", tools=[{"function": {"name": "play"}}])
    case = Example("toolcall-Play-7", "f", request, calling(play={"song": "Help"}))
    assert is_right(case, calling(play={"song": "help"}))
    assert not is_right(case, calling(play={"song": "Yesterday"}))


def test_an_extracted_name_must_be_in_its_sentence():
    schema = {"json_schema": {"schema": {"properties": {"name": {"type": "string"}}}}}
    case = Example("1", "f", chat("The Anchor is a pub.", response_format=schema))
    answers = ['{"name": "the anchor"}', '{"name": "unknown"}', '{"name": ""}', '{"name": "The']
    assert [is_right(case, saying(answer)) for answer in answers] == [True, False, False, False]


def test_the_sample_never_measures_what_it_warms_on():
    digests = [
        prompt_digest(case) for case in builtin_workload.measured() + builtin_workload.warming()
    ]
    assert len(set(digests)) == len(digests)
