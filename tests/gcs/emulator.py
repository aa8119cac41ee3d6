"""Run gcp-storage-emulator in memory, in a process of its own."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def running():
    """The emulator's address. It ends with this process, however that ends."""
    with subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def main():
    import logging

    from gcp_storage_emulator import server, storage
    from gcp_storage_emulator.handlers import objects

    logging.disable()
    # Nothing reads these back, and they would cost more than the work under test: a dump of every object's metadata
    # after each change, and an MD5 of each object.
    storage.Storage._write_config_to_file = lambda self: None
    objects._md5 = lambda content: "1B2M2Y8AsgTpgAmY7PhCfg=="
    emulator = server.create_server("127.0.0.1", 0, in_memory=True)
    with emulator:
        print(emulator._api._httpd.server_port, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
