"""`moebus forget` also erases the files that a release wrote."""

import pytest

from tests.compatibility.conftest import DIRECTORY
from tests.e2e.erasure.support import find_files


@pytest.mark.parametrize("installation", [DIRECTORY / "b21c5e6" / "embedded.tar.xz"], ids=["embedded"], indirect=True)
def test_forget_removes_an_end_user_from_the_bytes_of_released_files(installation):
    data_directory, erased_texts = installation.directory / "data", ("Petra Kolb", "Elder Gate", '"alice"')
    installation.wait_until_idle()
    assert all(find_files(data_directory, text) for text in erased_texts)

    installation.run_command("forget", "--owner", "app", "--user", "alice")

    assert find_files(data_directory, *erased_texts) == []
    assert "Tarn Bridge" in installation.send_request("admin", "GET", "/v1/requests.csv").text
