import pytest

from fedq.errors import FedqError
from fedq_aggregator.service import serve_aggregator


@pytest.mark.parametrize(
    ("text", "says"),
    [('{"sites": {}, "format": 2}', "Upgrade fedq"), ('{"sites": {"a', "is not a copy of")],
)
async def test_a_newer_or_damaged_spending_file_is_refused_and_kept(tmp_path, text, says):
    (path := tmp_path / "spending.json").write_text(text)
    with pytest.raises(FedqError, match=says):
        await serve_aggregator(None, None, tmp_path / "out", spending_file=path)
    assert path.read_text() == text
