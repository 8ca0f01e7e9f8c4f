import pytest

import llmcal
from tests.serving.running import write_calibrators


@pytest.fixture(scope="session")
def calibrators(tiny_folder, tmp_path_factory):
    def fit(file, instruction):
        scores = llmcal.score(tiny_folder, file, instruction=instruction, shots=2, hidden_states=True)
        return llmcal.fit(scores, method="probe", max_error=0.6)

    return write_calibrators(tmp_path_factory.mktemp("calibrators"), 90, fit)
