from pathlib import Path


def bytes_read():
    """By all threads of this process so far, from the page cache too."""
    return int(Path("/proc/self/io").read_text().split()[1])
