"""--log-file holds what an operator needs, and its loss harms no request."""

import json
import logging
import shutil

import pytest

from headlong import HeadlongError
from headlong.server.logs import log_as_json
from headlong.server.options import ListedModel, ServerOptions
from headlong.server.run import serve

logger = logging.getLogger("headlong.server")


@pytest.fixture
def log(tmp_path, monkeypatch):
    """The file's path. The process's logging is put back afterwards."""
    levels = {each: each.level for each in (logging.root, logging.getLogger("headlong"))}
    monkeypatch.setattr(logging.root, "handlers", [])
    (tmp_path / "logs").mkdir()
    yield tmp_path / "logs" / "server.log"
    logging.captureWarnings(False)
    for handler in logging.root.handlers:
        handler.close()
    for each, level in levels.items():
        each.setLevel(level)


def messages(log):
    return [json.loads(line)["message"] for line in log.read_text().splitlines()]


def test_a_start_that_fails_says_why(log, tmp_path):
    with pytest.raises(HeadlongError):
        serve([ListedModel(str(tmp_path), {}, ())], ServerOptions(port=0, log_file=str(log)))
    assert "has no config.json" in messages(log)[-1]


def test_logging_outlasts_the_files_folder(log):
    log_as_json("info", str(log))
    shutil.rmtree(log.parent)
    logger.info("lost")
    log.parent.mkdir()
    logger.info("kept")
    assert messages(log) == ["kept"]
