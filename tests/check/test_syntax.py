import ast
import runpy
import sys
import warnings

from opscope.check.rules.dataset_modified.writes import WriteKind, write_at
from opscope.check.syntax import parsed_file, running_calls


def test_source_is_read_although_the_program_turns_its_warnings_into_errors(tmp_path):
    file = tmp_path / "program.py"
    file.write_text('digits = "\\d"\nsample += noise\n')
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert write_at((str(file), 2)).kind is WriteKind.UPDATE


CALLS = """
@(lambda: lambda function: function)()
def function():
    while call(1).again(call(2), key=call(*[3])) is None:
        pass
    try:
        return [call(4) for _ in "ab"], call(5) if call(6) else call(7)
    finally:
        (call(8)
            .again(9))

function(), (lambda: call(10))(), (lambda: call(11).again(12))()
first, second = lambda: call(13), lambda: call(14)
second(), first()
"""


def test_the_running_call_is_told_from_the_others_on_its_line(tmp_path):
    """Python 3.10 does not say which it is."""
    found = []

    class Spy:
        def again(self, *_, **__):
            frame = sys._getframe(1)
            found.append(list(map(ast.unparse, running_calls(parsed_file(str(file)), frame))))
            return self

    file = tmp_path / "program.py"
    file.write_text(CALLS)
    runpy.run_path(str(file), {"call": Spy().again})
    expected = [
        *("call(1)", "call(2)", "call(*[3])", "call(1).again(call(2), key=call(*[3]))"),
        *("call(4)", "call(4)", "call(6)", "call(5)", "call(8)", "call(8).again(9)"),
        *("call(10)", "call(11)", "call(11).again(12)"),
    ]
    assert found[:-2] == [[text] for text in expected]
    assert "call(14)" in found[-2] and "call(13)" in found[-1]
