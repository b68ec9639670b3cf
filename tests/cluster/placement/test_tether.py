import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from outrider.cluster.placement.tether import tethered

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tie a process to its parent")


def test_a_program_is_killed_when_the_thread_that_started_it_ends():
    def start():
        process = subprocess.Popen(tethered(["sh", "-c", "echo $$; exec sleep 100"]), stdout=subprocess.PIPE)
        assert int(process.stdout.readline()) == process.pid
        return process

    with ThreadPoolExecutor(1) as thread:
        process = thread.submit(start).result()
        assert process.poll() is None
    with process:
        assert process.wait(60) == -signal.SIGKILL


def test_a_program_treats_signals_as_if_it_had_been_started_directly():
    command = ["grep", "^Sig[BI]", "/proc/self/status"]  # those that it blocks, and those that it ignores
    assert subprocess.check_output(tethered(command)) == subprocess.check_output(command)
