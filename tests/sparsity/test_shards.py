import sys
from pathlib import Path

import pytest

from tests.processes import finish, start


@pytest.mark.processes
def test_two_ranks_match_one_process_and_the_wrong_order_is_refused():
    script = Path(__file__).with_name("ranks.py")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        start(sys.executable, script, rank, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME=loopback)
        for rank in range(2)
    ]
    try:
        assert all("agrees" in finish(rank).stdout for rank in ranks)
    finally:
        ranks[1].kill()
