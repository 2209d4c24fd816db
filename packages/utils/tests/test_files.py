import pytest

from peergrad.utils import UsageError, file_kind, read_text_file


def test_marks_and_line_ends_are_left_out(tmp_path):
    (tmp_path / "a file").write_bytes("\ufeff é\r\nb\r\n".encode())
    assert read_text_file("note", tmp_path / "a file") == "é\nb"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b"\xe9", "not UTF-8 text"),
        ("ab".encode("utf-16-le"), "not UTF-8 text"),
        ("ab".encode("utf-16"), "not UTF-8 text"),
        (b"a" * 65537, "is over"),
    ],
    ids=["missing", "empty", "binary", "unmarked", "utf-16", "large"],
)
def test_a_file_that_is_of_no_use_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=f"the note {tmp_path}/file.*{cause}"):
        read_text_file("note", tmp_path / "file")


def test_a_path_is_absent_only_if_the_system_says_so(tmp_path):
    (file := tmp_path / "file").touch()
    kinds = map(file_kind, [tmp_path, file, tmp_path / "none", file / "below"])
    assert list(kinds) == ["folder", "file", None, None]
    with pytest.raises(OSError, match="name"):
        file_kind(tmp_path / ("x" * 300))
