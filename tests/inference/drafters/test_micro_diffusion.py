import pytest

from gnusnode.inference.drafters.micro_diffusion import breaks_python


@pytest.mark.parametrize(
    ("code", "broken"),
    [
        ("def f(x)", True),
        ("x = 1\ny = 2 +* 3", True),
        ("x = (1]", True),
        ("def f(x):", False),
        ("x = f(1,", False),
        ("def f():\n    '''Not code: ) (", False),
        ("try:\n    x = 1", False),
        ("@cache", False),
        ("pattern = '\\d'", False),
        ("x = 1 + \\", False),
        ("x = = 1\ny = 2", False),  # the fault is not this line's
        ("x = 1\n```\nThat is all.", False),
    ],
)
def test_only_the_line_that_first_breaks_the_program_is_pruned(code, broken):
    assert breaks_python(f"Here:\n```python\n{code}", "\n   ") is broken


def test_other_languages_are_left_alone():
    assert not breaks_python("```sql\nSELECT * FROM t", "\n")
