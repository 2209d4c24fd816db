import pytest

from peergrad.utils import UsageError, require_int, require_number


def test_a_maximum_is_allowed_and_named():
    assert require_int("count", 1000, minimum=1, maximum=1000) == 1000
    assert require_number("share", 1, maximum=1) == 1.0
    with pytest.raises(UsageError, match="count must be at most 1,000, not 1,001"):
        require_int("count", 1001, minimum=1, maximum=1000)
    with pytest.raises(UsageError, match=r"share must be at most 1, not 1\.5"):
        require_number("share", 1.5, maximum=1)
