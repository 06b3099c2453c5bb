import json
import os
import platform
import subprocess
import sys

import pytest

# Frees a block of each size, having written to its first 64 MiB, and prints how much of that the process still holds.
SCRIPT = """
import sys
import numpy as np
from benchmarks.measuring import resident_mib
from siglip_jax.allocator import reuse_freed_memory

def kept(size):
    before = resident_mib("VmRSS")
    np.empty(size, np.uint8)[: 2**26] = 1
    return resident_mib("VmRSS") - before

reuse_freed_memory()
print([kept(int(size)) for size in sys.argv[1:]])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or platform.libc_ver()[1] < "2.36", reason="needs glibc 2.36")
def test_a_small_block_is_kept_and_one_that_could_fill_the_machine_is_handed_back():
    quarter = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    large, small = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, str(quarter), str(2**26)]))
    assert large < 8
    assert small > 56
