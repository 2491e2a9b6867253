import json
import sys
from functools import cache
from pathlib import Path

import pytest
from support import python

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def record_all(tmp_path_factory):
    """Records programs of the corpus in one process, and gives the folder of their recordings."""

    @cache
    def record(names, **options):
        folder = tmp_path_factory.mktemp("leaks")
        script = Path(__file__).with_name("corpus.py")
        python(script, folder, json.dumps(options), *names, timeout=900)
        return folder

    return record
