import pytest

from tests.guards import GUARDS, ROOT


@pytest.mark.parametrize("guard", GUARDS, ids=[guard.fault for guard in GUARDS])
def test_each_guard_and_its_test_are_where_the_table_says(guard):
    file, _, name = guard.test.partition("::")
    assert guard.source.read_text().count(guard.code) == 1
    assert f"def {name.partition('[')[0]}(" in (ROOT / "tests" / file).read_text()
