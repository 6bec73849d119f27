import os
import tempfile

import pytest


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The temporary folder of a user whose name has a space, and a letter outside cp1252."""
    (folder := tmp_path / "Łucja O'Neil").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", os.fspath(folder))
    return folder
