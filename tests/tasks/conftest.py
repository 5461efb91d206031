import pytest

from support.plain import PlainFederation


class Watched(PlainFederation):
    """Keeps the questions asked. `interfere` may return an outcome in place of the sites'."""

    def __init__(self, folder):
        super().__init__(folder)
        self.asked, self.interfere = [], lambda question: None

    def ask(self, question, sites):
        self.asked.append(question.name)
        return self.interfere(question) or super().ask(question, sites)


@pytest.fixture
def federation(tmp_path):
    return Watched(tmp_path / "state")
