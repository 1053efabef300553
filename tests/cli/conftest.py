import pytest

from kernelgen_client import get_num_threads, set_num_threads
from kernelgen_service.cli import main
from support.services import shared


@pytest.fixture
def kernelgen(capsys, monkeypatch, tmp_path, isolated):
    """Returns the output or, when `fails`, the message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELGEN_URL", shared().url)
    threads = get_num_threads()

    def run(*arguments, fails=False):
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
        output, message = capsys.readouterr()
        assert bool(status) == fails, message
        return message if fails else output

    yield run
    set_num_threads(threads)
