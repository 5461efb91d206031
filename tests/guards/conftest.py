import pytest

from guards import toy


@pytest.fixture(autouse=True, scope="module")
def toy_task():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedq_sites.core.participation.open_participant", toy.Participant)
        patch.setattr("fedq_aggregator.core.course.open_study", toy.study)
        yield
