import warnings

from opscope.check.rules.dataset_modified.writes import WriteKind, write_at


def test_source_is_read_although_the_program_turns_its_warnings_into_errors(tmp_path):
    file = tmp_path / "program.py"
    file.write_text('digits = "\\d"\nsample += noise\n')
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert write_at((str(file), 2)).kind is WriteKind.UPDATE
