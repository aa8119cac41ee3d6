"""Run gcp-storage-emulator in memory, in a process of its own."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace


@contextmanager
def running():
    """The emulator's address. It ends with this process, however that ends."""
    with subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def _compose_in_one_pass(compose, request, response, storage):
    """The emulator appends source by source, which copies 32 parts 16 times over. Google copies nothing."""
    unread = [each["name"] for each in request.data["sourceObjects"]]

    def all_at_first(bucket, _):
        parts = [storage.get_file(bucket, name) for name in unread]
        unread.clear()
        return b"".join(parts)

    joining = SimpleNamespace(get_file=all_at_first, get_file_obj=storage.get_file_obj, create_file=storage.create_file)
    compose(request, response, joining)


def main():
    import logging

    from gcp_storage_emulator import server, storage
    from gcp_storage_emulator.handlers import objects

    logging.disable()
    # Nothing reads these back, and they would cost more than the work under test: a dump of every object's metadata
    # after each change, and an MD5 of each object.
    storage.Storage._write_config_to_file = lambda self: None
    objects._md5 = lambda content: "1B2M2Y8AsgTpgAmY7PhCfg=="
    # It ignores a new bucket's own policy, and would keep every deleted byte in memory.
    storage.Storage._bucket_soft_delete_retention_seconds = lambda self, bucket: 0
    for _, methods in server.HANDLERS:
        if methods.get("POST") is objects.compose:
            methods["POST"] = partial(_compose_in_one_pass, objects.compose)
    emulator = server.create_server("127.0.0.1", 0, in_memory=True)
    with emulator:
        print(emulator._api._httpd.server_port, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
